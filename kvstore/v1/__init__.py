"""Stubs generated from proto/kvstore/v1/kvstore.proto by `make stubs`."""
