"""Messages to tokens and checkpoints, and a model's output to reasoning, text and calls."""
