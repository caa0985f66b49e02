"""The daemon: the gRPC service, its options, start and stop, metrics."""
