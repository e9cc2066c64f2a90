"""A silo's signed running total, which its peers keep and show back to it.

Only the silo can sign its own total, so whoever relays or keeps one can withhold it but not raise it.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fedkg_crypto.errors import SecurityError
from fedkg_crypto.hashing import framed
from fedkg_crypto.identity import Identity, IdentityKey

MARK_BYTES, MAX_MARKS = 8, 24
_NUMBERS = struct.Struct(">2d")
_SIGNATURE_BYTES = 64


@dataclass(frozen=True)
class Tally:
    raw: bytes
    """The signature, the total, the time and the marks."""

    def __post_init__(self) -> None:
        marks, rest = divmod(len(self.raw) - _SIGNATURE_BYTES - _NUMBERS.size, MARK_BYTES)
        if rest or not 1 <= marks <= MAX_MARKS:
            raise SecurityError("a signed total has an impossible length")

    @classmethod
    def sign(cls, key: IdentityKey, total: float, time: float, marks: Sequence[bytes]) -> Self:
        body = _NUMBERS.pack(total, time) + b"".join(marks)
        return cls(key.sign(_statement(body)) + body)

    def is_signed_by(self, member: Identity) -> bool:
        try:
            member.verify(self.raw[:_SIGNATURE_BYTES], _statement(self.raw[_SIGNATURE_BYTES:]))
        except SecurityError:
            return False
        return True

    @property
    def total(self) -> float:
        """In mu²: the whole cost of every job that the silo has offered a key for. It only rises."""
        return float(_NUMBERS.unpack_from(self.raw, _SIGNATURE_BYTES)[0])

    @property
    def time(self) -> float:
        return float(_NUMBERS.unpack_from(self.raw, _SIGNATURE_BYTES)[1])

    @property
    def marks(self) -> list[bytes]:
        """A random name for this tally, then the names of recent ones whose totals it includes."""
        starts = range(_SIGNATURE_BYTES + _NUMBERS.size, len(self.raw), MARK_BYTES)
        return [self.raw[start : start + MARK_BYTES] for start in starts]

    @property
    def mark(self) -> bytes:
        return self.marks[0]


def _statement(body: bytes) -> bytes:
    return framed(b"fedkg total 1", body)
