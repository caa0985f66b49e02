"""All that touches mlx-vlm's models. Importing a module of this package imports mlx-vlm."""
