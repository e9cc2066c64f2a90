"""Mutual-TLS gRPC: what both ends must agree on, and the dialling side."""

import os

# gRPC's core logs each failed handshake to standard error. Our own errors name the cause.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
