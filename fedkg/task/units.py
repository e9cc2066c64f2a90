"""The privacy unit: what differential privacy hides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

Rows: TypeAlias = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Unit:
    """One user or series. `rows` are the same whichever other units the silo holds."""

    id: str
    rows: Rows


@dataclass(frozen=True)
class Units:
    """A table's units, each cut out only when it is wanted."""

    ids: Sequence[str]
    rows_of: Callable[[int], Rows]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, number: int) -> Unit:
        return Unit(self.ids[number], self.rows_of(number))

    def take(self, numbers: Sequence[int]) -> "Units":
        return Units([self.ids[number] for number in numbers], lambda at: self.rows_of(numbers[at]))

    def __iter__(self) -> Iterator[Unit]:
        return (self[number] for number in range(len(self)))
