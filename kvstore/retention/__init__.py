"""What to keep: pins, thinning, and what belongs to one prompt alone."""
