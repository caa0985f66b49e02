"""HTTP: who may ask, and the servers that answer."""
