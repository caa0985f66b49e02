"""What the store holds and why it missed, in words. For its owner: the command line and the dashboard."""
