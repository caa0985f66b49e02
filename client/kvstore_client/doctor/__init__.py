"""The checks of `kvstore-cli doctor`."""
