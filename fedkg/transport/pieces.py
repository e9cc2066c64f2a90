"""Large messages travel as bounded pieces, each with the whole length.

Pieces carry no digest, since TLS authenticates every byte. A blob is also checked against the digest that
names it.
"""

from fedkg.errors import InputError
from fedkg.transport.options import LARGEST_BLOB, PIECE_BYTES
from fedkg_proto import fedkg_pb2 as wire


def piece_of(whole: bytes | memoryview, offset: int) -> wire.Piece:
    return make_piece(bytes(whole[offset : offset + PIECE_BYTES]), offset, len(whole))


def later_offsets(whole_length: int) -> range:
    return range(PIECE_BYTES, whole_length, PIECE_BYTES)


def make_piece(data: bytes, offset: int, whole_length: int) -> wire.Piece:
    return wire.Piece(offset=offset, whole_length=whole_length, data=data)


def data_of(piece: wire.Piece, *, offset: int, whole_length: int | None = None) -> bytes:
    """The piece's bytes, if it is the piece that was due."""
    if piece.whole_length > LARGEST_BLOB or whole_length not in (None, piece.whole_length):
        raise InputError(f"a message has the wrong length, {piece.whole_length:,} bytes")
    data = piece.data
    if piece.offset != offset or len(data) != min(PIECE_BYTES, piece.whole_length - offset):
        raise InputError("a piece of a message is out of place or has the wrong length")
    return data
