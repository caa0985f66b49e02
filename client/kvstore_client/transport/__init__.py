"""Calls to the daemon, its shared memory, and the thread that saves. Nothing here imports MLX."""
