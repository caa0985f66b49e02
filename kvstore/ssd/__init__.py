"""The SSD tier: an LMDB index over LMDB volumes."""
