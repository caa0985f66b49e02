"""What makes two loaded models the same."""
