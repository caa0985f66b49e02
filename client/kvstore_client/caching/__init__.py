"""One conversation's cache from its claim to its last save, and the caches that stay live."""
