"""One interface to the models of mlx-lm and mlx-vlm."""
