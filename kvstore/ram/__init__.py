"""The RAM tier: an LRU of records in shared memory."""
