"""Compares cold and resumed runs of every architecture in mlx-lm and mlx-vlm, to check `step_rule`."""
