"""The privacy unit: what differential privacy hides."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Rows: TypeAlias = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Unit:
    """One user or series. `rows` are the same whichever other units the silo holds."""

    id: str
    rows: Rows


@dataclass(frozen=True)
class UnitSpans:
    """Each unit's id, and the times of its first and last row in seconds since 1970."""

    ids: Sequence[str]
    first: NDArray[np.float64]
    last: NDArray[np.float64]
    rows: NDArray[np.int64]
    """How many it has, or 1 if the task does not say."""

    @classmethod
    def undated(cls, ids: Sequence[str]) -> "UnitSpans":
        """Rows with no date could be of any age."""
        return cls(ids, np.full(len(ids), -np.inf), np.full(len(ids), np.inf), np.ones(len(ids), np.int64))


@dataclass(frozen=True, kw_only=True)
class NamedColumns:
    """A table's rows by column, with the unit that each belongs to."""

    ids: Sequence[str]
    unit: NDArray[np.integer]
    """Each row's index into `ids`."""
    column: Callable[[str, Any], NDArray[Any]]
    """(our name, kind) -> each row's text, number or local time in seconds since 1970; "" or NaN if blank."""
    by_key: Collection[str] = ()
    """Text columns whose spelling other units may have decided. Only their `key` is a unit's own."""


@dataclass(frozen=True)
class Units:
    """A table's units, each cut out only when it is wanted."""

    ids: Sequence[str]
    rows_of: Callable[[int], Rows]

    @classmethod
    def none(cls) -> "Units":
        return cls([], lambda _: {})

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, number: int) -> Unit:
        return Unit(self.ids[number], self.rows_of(number))

    def take(self, numbers: Sequence[int]) -> "Units":
        return Units([self.ids[number] for number in numbers], lambda at: self.rows_of(numbers[at]))

    def __iter__(self) -> Iterator[Unit]:
        return (self[number] for number in range(len(self)))
