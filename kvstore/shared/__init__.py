"""The shared tier: immutable objects on S3-compatible storage."""
