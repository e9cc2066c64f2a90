"""The stored form of the balances: a few arrays with one element for each unit that the silo has seen.

A unit is 64 bits of the keyed hash of its id. Two units that collide share a balance, which only costs
them budget. Units are only appended, so a bitmap by position stays valid. The arrays are written whole,
and the audit log holds their digest.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fedkg.errors import StateError
from fedkg.storage.journal import Journal
from fedkg_crypto.hashing import sha256

SCHEMA = "CREATE TABLE balances (number INTEGER PRIMARY KEY, piece BLOB NOT NULL) STRICT"
# SQLite takes no value over 1 GB.
_PIECE_BYTES = 1 << 26
_COLUMNS = ("keys", "since", "read_ahead")
_GROUPS = ("paid", "present", "admitted", "terms")

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Positions = NDArray[np.intp]


@dataclass
class UnitTable:
    keys: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    since: Floats = field(default_factory=lambda: np.zeros(0))
    """The earliest time at which a job may have read the unit."""
    read_ahead: Floats = field(default_factory=lambda: np.zeros(0))
    """The latest of its rows that a job on the whole history read before the row's own date."""
    paid: dict[str, Floats] = field(default_factory=dict)
    """By id column: what the unit has paid for jobs that are no longer in `admitted`."""
    present: dict[str, NDArray[np.uint8]] = field(default_factory=dict)
    """By data set: a bitmap of the units that were in it when it was last read."""
    admitted: dict[str, NDArray[np.uint8]] = field(default_factory=dict)
    """By job: a bitmap of the units that pay for it,"""
    terms: dict[str, Floats] = field(default_factory=dict)
    """and the cap and the number of charges that they were checked against."""

    def __len__(self) -> int:
        return len(self.keys)

    def positions(self, keys: NDArray[np.uint64]) -> Positions:
        """Appends those that are new. It sorts known and new alike, so its time singles out neither."""
        known, both = len(self), np.concatenate([self.keys, keys])
        _, first, distinct = np.unique(both, return_index=True, return_inverse=True)
        new = first >= known
        self.keys = np.concatenate([self.keys, both[first[new]]])
        first[new] = np.arange(known, len(self))
        self.since = self._padded(self.since, math.inf)
        self.read_ahead = self._padded(self.read_ahead, -math.inf)
        return first[distinct[known:]]

    def paid_under(self, column: str) -> Floats:
        return self._padded(self.paid.get(column, np.zeros(0)), 0)

    def flags(self, bitmap: NDArray[np.uint8]) -> Flags:
        """A bitmap from before later units were appended is false for them."""
        flags = np.zeros(len(self), bool)
        bits = np.unpackbits(bitmap)[: len(self)]
        flags[: len(bits)] = bits
        return flags

    def flags_at(self, positions: Positions) -> Flags:
        flags = np.zeros(len(self), bool)
        flags[positions] = True
        return flags

    def _padded(self, values: Floats, filler: float) -> Floats:
        return np.pad(values, (0, len(self) - len(values)), constant_values=filler)

    @classmethod
    def load(cls, journal: Journal, digest: str) -> Self:
        database = journal.database
        data = b"".join(row[0] for row in database.run("SELECT piece FROM balances ORDER BY number"))
        if (sha256(data).hex() if data else "") != digest:
            raise StateError(f"{database.description} is damaged: its balances have changed")
        table = cls()
        for name, array in (safetensors.numpy.load(data) if data else {}).items():
            group, _, key = name.partition(" ")
            if group in _GROUPS:
                getattr(table, group)[key] = array
            else:
                setattr(table, group, array)
        return table

    def save(self, journal: Journal, **noted: Any) -> None:
        """`noted` goes into the audit log with the digest."""
        arrays = {name: getattr(self, name) for name in _COLUMNS}
        arrays |= {f"{group} {key}": each for group in _GROUPS for key, each in getattr(self, group).items()}
        data, database = memoryview(safetensors.numpy.save(arrays)), journal.database
        with database.transaction():
            # Deleting first lets SQLite use the same pages again.
            database.run("DELETE FROM balances")
            for start in range(0, len(data), _PIECE_BYTES):
                database.run("INSERT INTO balances VALUES (NULL, ?)", data[start : start + _PIECE_BYTES])
            journal.append("balances", digest=sha256(data).hex(), **noted)
