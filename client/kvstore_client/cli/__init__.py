"""kvstore-cli. Only the commands that run a model import MLX."""
