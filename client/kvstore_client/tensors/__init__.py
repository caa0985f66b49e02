"""Cache objects to bytes and back, and changes to their buffers."""
