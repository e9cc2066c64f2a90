"""One series on an unbroken run of periods, with its columns as numbers."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedkg.service import settings as base
from fedkg.tasks.sales.common.calendar import (
    TIME_GRIDS,
    YEARS_KEPT,
    Array,
    Calendar,
    Clock,
    calendar,
    one_hot,
)
from fedkg.tasks.sales.config import Frequency, Settings, SharedColumn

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
            return np.column_stack([np.arcsinh(cells.clip(self.low, self.high)), np.isnan(cells)])
        texts = cells.tolist()
        codes = {text: self._code(text.casefold()) for text in set(texts)}
        return one_hot(np.fromiter(map(codes.__getitem__, texts), np.int64, len(texts)), self.width)

    def _code(self, text: str) -> int:
        if self.values is not None:
            return self.values.index(text) if text in self.values else -1
        return zlib.crc32(text.encode(errors="replace")) % self.buckets if text else -1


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
    cache_calendar: bool = True
    """Off in the shared track, where no cache may be filled by one unit for the next."""

    @cached_property
    def _own_calendar(self) -> Calendar:
        return Calendar(self.clock, self.start, len(self.sales))

    @property
    def calendar(self) -> Calendar:
        return (
            calendar(self.clock, self.start, len(self.sales)) if self.cache_calendar else self._own_calendar
        )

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
        return TIME_GRIDS[self.frequency]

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

    def series(
        self,
        days: Array,
        sales: Array,
        cells: Mapping[str, Array],
        *,
        spare: int = 0,
        cache_calendar: bool = True,
    ) -> Series:
        """Lay out one series' rows, which are sorted by date.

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
            rows = self.encode({name: values[kept] for name, values in cells.items()}, len(at), ahead=ahead)
            spread_out = np.full((length, rows.shape[1]), np.nan, np.float32)
            spread_out[at] = rows
            return spread_out

        ahead = _usual_where_missing(channels(ahead=True), self.clock.week)
        return Series(
            self.clock, start, dense, ahead, _last_where_missing(channels(ahead=False)), cache_calendar
        )

    def encode(self, cells: Mapping[str, Array], rows: int, *, ahead: bool) -> Array:
        """[rows, channels] of the columns that are, or are not, known ahead."""
        encoded = [column.encode(cells[column.name]) for column in self.columns if column.ahead == ahead]
        return np.hstack([np.empty((rows, 0)), *encoded], dtype=np.float32)


def _usual_where_missing(values: Array, week: int) -> Array:
    """A blank, or a date with no row, gets its weekday's mean. Zero would read as "closed" or "free"."""
    there, weekday = np.isfinite(values), np.arange(len(values)) % week
    members = one_hot(weekday, week).T
    sums, counts = members @ np.nan_to_num(values), members @ there
    overall = sums.sum(axis=0) / counts.sum(axis=0).clip(1)
    return np.where(there, values, np.where(counts > 0, sums / counts.clip(1), overall)[weekday])


def _last_where_missing(values: Array) -> Array:
    """Only earlier rows may stand in for a column that is known afterwards."""
    latest = np.maximum.accumulate(np.isfinite(values) * np.arange(len(values))[:, None], axis=0)
    return np.asarray(np.nan_to_num(np.take_along_axis(values, latest, axis=0)))
