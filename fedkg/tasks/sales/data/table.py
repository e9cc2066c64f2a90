"""One silo's sales, in memory."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.tables.arrays import Texts, group_starts, owners
from fedkg.tables.names import key
from fedkg.tables.numbers import parse_number
from fedkg.tables.options import Kind, ReadOptions
from fedkg.tables.stats import ReadStats
from fedkg.tasks.sales.config import Frequency
from fedkg.tasks.sales.data.options import Missing


@dataclass(frozen=True, eq=False, kw_only=True)
class SalesTable:
    """Rows sorted by series, then date. Series `i` has the rows from `starts[i]` up to `starts[i + 1]`."""

    series: Texts
    starts: NDArray[np.int64]
    day: NDArray[np.int32]
    """Days since 1970."""
    sales: NDArray[np.float64]
    """NaN where blank, as in `numbers`."""
    numbers: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)
    texts: Mapping[str, Texts] = field(default_factory=dict)
    written: Mapping[str, Texts] = field(default_factory=dict)
    """The cells of `numbers` as text, for a job that declares such a column as labels."""
    label_numbers: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)
    """Where rows were summed, what a column of `texts` would have given as a column of numbers."""
    frequency: Frequency = "daily"
    missing: Missing | None = None
    """What a period with no row means, if the user has said. The module `missing` adds the zeros."""
    sums_longer_periods: bool = False
    """Whether finer dates were summed, so that a period at either end may be incomplete."""
    span: tuple[int, int] | None = None
    """The first and last period that the whole table covers. It depends on every unit."""
    joins: tuple[Callable[[SalesTable], SalesTable], ...] = ()
    """Each looks up a dated table's columns again, for rows that are added."""
    unit: Texts | None = None
    """Each series' privacy unit, where the silo names one coarser than the series."""
    dates: Texts | None = None
    """Each row's date as it was written. Only `read_future` keeps these."""
    options: ReadOptions = field(default_factory=ReadOptions)
    stats: ReadStats = field(default_factory=ReadStats)

    def __len__(self) -> int:
        return len(self.day)

    @property
    def owner(self) -> NDArray[np.int32]:
        """Each row's index into `series`."""
        return owners(self.starts)

    @property
    def unit_ids(self) -> Texts:
        """Each series' privacy unit."""
        return self.series if self.unit is None else self.unit

    @property
    def kinds(self) -> dict[str, Kind]:
        """The further columns, by name."""
        numbers: dict[str, Kind] = dict.fromkeys(self.numbers, "number")
        texts: dict[str, Kind] = dict.fromkeys(self.texts, "text")
        return dict(sorted((numbers | texts).items()))

    def find(self, name: str) -> str | None:
        """This table's spelling of a further column's name, if it has the column."""
        return next((own for own in self.kinds if key(own) == key(name)), None)

    def column(self, name: str, kind: Kind) -> NDArray[Any]:
        """A further column as `kind`, from each cell's own text. All blank if the table lacks it."""
        own = self.find(name)
        if own is None:
            return np.full(len(self), np.nan) if kind == "number" else np.full(len(self), "", object)
        values = self.numbers[own] if own in self.numbers else self.texts[own]
        if self.kinds[own] == kind:
            return values
        if kind == "number" and own in self.label_numbers:
            return self.label_numbers[own]
        if kind == "number":
            return as_numbers(self.texts[own], self.options.decimal)
        return self.written[own] if own in self.written else _as_texts(self.numbers[own])

    def select(self, keep: NDArray[np.bool_]) -> SalesTable:
        """The rows where `keep` is true. Series left with none go."""
        return self.take(keep, *group_starts(self.owner[keep], len(self.series)))

    def only(self, series_id: str) -> SalesTable:
        """One series' rows, if it has any, found without looking at the others'."""
        first, end = bisect_left(self.series, series_id), bisect_right(self.series, series_id)
        starts = self.starts[first : end + 1]
        return self.take(slice(starts[0], starts[-1]), slice(first, end), starts - starts[0])

    def take(
        self, keep: NDArray[Any] | slice, present: NDArray[Any] | slice, starts: NDArray[np.int64]
    ) -> SalesTable:
        """The rows `keep`, which form the series `present` and begin at `starts`."""
        return replace(
            self,
            series=self.series[present],
            starts=starts,
            day=self.day[keep],
            sales=self.sales[keep],
            numbers={name: values[keep] for name, values in self.numbers.items()},
            texts={name: values[keep] for name, values in self.texts.items()},
            written={name: values[keep] for name, values in self.written.items()},
            label_numbers={name: values[keep] for name, values in self.label_numbers.items()},
            unit=None if self.unit is None else self.unit[present],
            dates=None if self.dates is None else self.dates[keep],
        )

    def columns(self) -> dict[str, Any]:
        """The table as `write_csv` takes it and the reader reads it."""
        columns = {
            "series_id": self.series[self.owner],
            "date": np.datetime_as_string(self.day.astype("datetime64[D]")),
            "sales": _as_texts(self.sales),
        }
        return columns | {
            name: _as_texts(self.numbers[name]) if name in self.numbers else self.texts[name]
            for name in self.kinds
        }


def as_numbers(texts: Texts, mark: str | None) -> NDArray[np.float64]:
    """NaN where a text is not a number."""
    known = {text: _as_number(text, mark or ".") for text in set(texts)}
    return np.array([known[text] for text in texts], float)


def _as_number(text: str, mark: str) -> float:
    """The table's decimal mark counts only where the cell could have either, which registration checks."""
    return (
        next(filter(math.isfinite, (parse_number(text, each) for each in (mark, ".", ","))), math.nan) + 0.0
    )


def _as_texts(numbers: NDArray[np.float64]) -> Texts:
    distinct, codes = np.unique(numbers, return_inverse=True)
    texts = ["" if math.isnan(each) else repr(each).removesuffix(".0") for each in distinct.tolist()]
    return np.array(texts, object)[codes]
