"""Limits and keepalive for both ends, side by side, because a mismatch gets clients ejected."""

from fedkg.errors import FedkgError, InputError, RefusedError, UnreachableError

PROTOCOL_HEADER = "fedkg-protocol"
POLL_S = 15.0
"""How long the coordinator holds a silo's call when it has no instruction."""
CALL_TIMEOUT_S = POLL_S + 45
HEARTBEAT_S = 1.0
"""How often a silo that is working on an answer sends a sign of life."""
CHECK_IN_S, CHECK_IN_TIMEOUT_S = 10.0, 30.0
"""How often, between other calls, a member asks about a new authority or address, and how long it waits."""
STOP_GRACE_S = 10.0
"""How long the step under way may take after SIGTERM, or after its job is cancelled."""
PIECE_BYTES = 1 << 20
PIECES_AT_ONCE = 4
"""Under way together, so that a long message does not wait a round trip for each."""
LARGEST_BLOB = 900 << 20
MAX_STREAMS, MAX_CALLS_EACH, MAX_CALLS = 8, 16, 1000
"""Calls under way on one connection, from one caller, and in all."""

_BOTH = [
    ("grpc.max_receive_message_length", 2 * PIECE_BYTES),
    ("grpc.max_send_message_length", 2 * PIECE_BYTES),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    # This one decides when an unanswered ping ends a connection, whatever the one above says.
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_BOTH,
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.max_concurrent_streams", MAX_STREAMS),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.so_reuseport", 0),
]
CLIENT_OPTIONS = [
    *_BOTH,
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 3_000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
]

ERROR_OF_STATUS: dict[str, type[FedkgError]] = {
    "INVALID_ARGUMENT": InputError,
    "PERMISSION_DENIED": RefusedError,
    "UNAVAILABLE": UnreachableError,
}
