"""The gRPC contract between a coordinator, its silos and its admins."""
