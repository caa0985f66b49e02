"""The scheduler behind `kvstore-cli serve`, and the store for other servers."""
