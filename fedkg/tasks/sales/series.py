"""One series on an unbroken run of periods, with its columns as numbers."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedkg import settings as base
from fedkg.tables.options import Frequency
from fedkg.tasks.sales.periods import CLOCKS, YEARS_KEPT, Array, Calendar, Clock, calendar, one_hot
from fedkg.tasks.sales.spec import Settings, SharedColumn

LARGEST_SALES = 1e18


class Column(SharedColumn):
    ahead: bool
    values: tuple[str, ...] | None = None
    """A silo's own vocabulary, in place of hashing. Only the personal track has one."""

    @property
    def width(self) -> int:
        return super().width if self.values is None else len(self.values)

    def encode(self, cells: Array) -> Array:
        if self.kind == "number":
            # asinh leaves flags alone and takes the logarithm of prices, so no scaler has to be fitted.
            return np.c_[np.nan_to_num(np.arcsinh(cells.clip(self.low, self.high))), np.isnan(cells)]
        texts = cells.tolist()
        codes = {text: self._code(text) for text in set(texts)}
        return one_hot(np.fromiter(map(codes.__getitem__, texts), np.int64, len(texts)), self.width)

    def blanks(self, count: int) -> Array:
        return np.full(count, np.nan) if self.kind == "number" else np.full(count, "", object)

    def _code(self, text: str) -> int:
        if self.values is not None:
            return self.values.index(text) if text in self.values else -1
        return zlib.crc32(text.encode()) % self.buckets if text else -1


@dataclass(frozen=True)
class Series:
    clock: Clock
    start: int
    sales: Array
    """NaN where there is no row or a blank, which is not the same as selling nothing."""
    ahead: Array
    """[periods, channels] of the known-ahead columns."""
    after: Array
    """The same of the columns that are known only afterwards."""

    @property
    def calendar(self) -> Calendar:
        return calendar(self.clock, self.start, len(self.sales))

    def since(self, index: int) -> Self:
        """As if the series had begun later."""
        kept = {name: getattr(self, name)[index:] for name in ("sales", "ahead", "after")}
        return replace(self, start=self.start + index, **kept)


class Layout(base.Settings):
    """What a network reads. A student's columns begin with its teacher's."""

    frequency: Frequency
    horizon: int
    columns: tuple[Column, ...]
    closures: tuple[tuple[int, bool], ...] = ()
    """Known-ahead channels which, when on or off, mean no sales. Only the personal track has any."""

    @classmethod
    def shared(cls, settings: Settings) -> Self:
        columns = (Column(**c.model_dump(), ahead=settings.is_known_ahead(c.name)) for c in settings.shared)
        return cls(frequency=settings.frequency, horizon=settings.periods_ahead, columns=tuple(columns))

    @property
    def clock(self) -> Clock:
        return CLOCKS[self.frequency]

    @cached_property
    def ahead_numbers(self) -> list[bool]:
        """For each known-ahead channel, whether it is a number's value rather than an indicator."""
        return self._numbers(ahead=True)

    @cached_property
    def after_numbers(self) -> list[bool]:
        return self._numbers(ahead=False)

    def _numbers(self, *, ahead: bool) -> list[bool]:
        columns = (column for column in self.columns if column.ahead == ahead)
        return [column.kind == "number" and i == 0 for column in columns for i in range(column.width)]

    def series(self, days: Array, sales: Array, cells: Mapping[str, Array], *, spare: int = 0) -> Series:
        """Lay out one series' rows, which are sorted by date. A column not in `cells` is blank.

        `spare` more periods than the usual years are kept, for rows that are yet to be forecast.
        """
        periods = self.clock.period(days)
        kept = periods > periods[-1] - YEARS_KEPT * self.clock.year - spare
        start = int(periods[kept][0])
        at = periods[kept] - start
        # One period more, so that the last has a neighbour.
        length = int(at[-1]) + 2
        dense = np.full(length, np.nan)
        dense[at] = sales[kept].clip(-LARGEST_SALES, LARGEST_SALES)

        def channels(*, ahead: bool) -> Array:
            encoded = [
                column.encode(cells[column.name][kept] if column.name in cells else column.blanks(len(at)))
                for column in self.columns
                if column.ahead == ahead
            ]
            return np.hstack([np.empty((len(at), 0)), *encoded], dtype=np.float32)

        ahead = _usual_where_absent(channels(ahead=True), at, length, self.clock.week)
        after = _last_where_absent(channels(ahead=False), at, length)
        return Series(self.clock, start, dense, ahead, after)


def _usual_where_absent(rows: Array, at: Array, length: int, week: int) -> Array:
    """A date with no row gets its weekday's mean. Zeros would read as "closed" or "free"."""
    weekday = one_hot(at % week, week)
    usual = (weekday.T @ rows + 1e-3 * rows.mean(axis=0)) / (weekday.sum(axis=0)[:, None] + 1e-3)
    dense = usual[np.arange(length) % week]
    dense[at] = rows
    return np.asarray(dense)


def _last_where_absent(rows: Array, at: Array, length: int) -> Array:
    """Only earlier rows may stand in for a column that is known afterwards."""
    return np.asarray(rows[np.searchsorted(at, np.arange(length), side="right") - 1])
