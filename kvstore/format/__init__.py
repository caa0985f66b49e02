"""Keys, records, layouts and payload frames. Nothing here does any I/O."""
