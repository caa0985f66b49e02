"""The store at work: gets, puts, writes to the SSD, and background work."""
