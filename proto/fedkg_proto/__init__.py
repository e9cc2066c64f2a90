"""The gRPC contract between a coordinator, its silos and its admins."""

PROTOCOL = 2
"""Rises whenever an older release could not take part. Both sides must have the same."""
