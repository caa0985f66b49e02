"""Read-only search: how far a prompt matches, and which records serve it."""
