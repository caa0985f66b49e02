"""The store behind kvstored: keys, records, the index, and the RAM, SSD and shared tiers."""
