"""One series on consecutive periods, and the schema that encodes its columns as numbers."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from fedkg.service.settings import Settings
from fedkg.tasks.sales.common.calendar import (
    MAX_HISTORY_YEARS,
    TIME_GRIDS,
    Array,
    Calendar,
    TimeGrid,
    one_hot,
)
from fedkg.tasks.sales.config import Frequency, SalesSettings, SharedColumn

MAX_SALES = 1e18


class Column(SharedColumn):
    ahead: bool
    """Whether it is known ahead. Otherwise it is past-only."""
    values: tuple[str, ...] | None = None
    """A silo's own vocabulary, in place of hashing. Only the personal track has one."""

    @property
    def width(self) -> int:
        return super().width if self.values is None else len(self.values)

    def blanks(self, rows: int) -> Array:
        return np.full(rows, np.nan) if self.kind == "number" else np.full(rows, "", object)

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
    """Ends in one period of padding, with NaN sales, to which indices outside the series are clipped."""

    calendar: Calendar
    sales: Array
    """NaN where there is no row or a blank, which is not the same as selling nothing."""
    known_ahead: Array
    """The encoded columns that are known for future dates. [periods, channels]"""
    past_only: Array

    def since(self, index: int) -> "Series":
        """As if the series had begun later."""
        calendar = Calendar(self.calendar.grid, self.calendar.start + index, len(self.sales) - index)
        return Series(calendar, self.sales[index:], self.known_ahead[index:], self.past_only[index:])


class FeatureSchema(Settings):
    """What a network reads. A student's columns begin with its teacher's."""

    frequency: Frequency
    horizon: int
    columns: tuple[Column, ...]
    closures: tuple[tuple[int, bool], ...] = ()
    """Known-ahead channels which, when on or off, mean no sales. Only the personal track has any."""
    max_regressors: ClassVar[int | None] = None
    """The most that one series' profile fits. Any further ones keep their prior."""

    @classmethod
    def shared(cls, settings: SalesSettings) -> Self:
        columns = (Column(**c.model_dump(), ahead=settings.is_known_ahead(c.name)) for c in settings.shared)
        return cls(frequency=settings.frequency, horizon=settings.periods_ahead, columns=tuple(columns))

    @property
    def grid(self) -> TimeGrid:
        return TIME_GRIDS[self.frequency]

    def is_numeric(self, *, ahead: bool) -> list[bool]:
        """For each known-ahead or past-only channel, whether it is a number rather than an indicator."""
        columns = (column for column in self.columns if column.ahead == ahead)
        return [column.kind == "number" and i == 0 for column in columns for i in range(column.width)]

    def encode(self, cells: Mapping[str, Array], rows: int, *, ahead: bool) -> Array:
        """The known-ahead or the past-only columns. [rows, channels]"""
        encoded = [column.encode(cells[column.name]) for column in self.columns if column.ahead == ahead]
        return np.hstack([np.empty((rows, 0)), *encoded], dtype=np.float32)

    def series(
        self,
        days: Array,
        sales: Array,
        cells: Mapping[str, Array],
        calendar: Callable[[TimeGrid, int, int], Calendar] = Calendar,
        future_periods: int = 0,
    ) -> Series:
        """Place one series' rows, sorted by date, on the grid. `future_periods` do not count as history."""
        periods = self.grid.period(days)
        kept = periods > periods[-1] - MAX_HISTORY_YEARS * self.grid.year - future_periods
        start = int(periods[kept][0])
        index = periods[kept] - start
        length = int(index[-1]) + 2

        def on_grid(rows: Array) -> Array:
            dense = np.full((length, *rows.shape[1:]), np.nan, rows.dtype)
            dense[index] = rows
            return dense

        cells = {name: values[kept] for name, values in cells.items()}
        return Series(
            calendar(self.grid, start, length),
            on_grid(sales[kept].clip(-MAX_SALES, MAX_SALES)),
            _impute_by_weekday(on_grid(self.encode(cells, len(index), ahead=True)), self.grid.week),
            _forward_fill(on_grid(self.encode(cells, len(index), ahead=False))),
        )

    def blank_series(self) -> Series:
        """A series with no data, from which to read the shapes of this schema's features."""
        return self.series(np.zeros(1, int), np.full(1, np.nan), {c.name: c.blanks(1) for c in self.columns})


def _impute_by_weekday(values: Array, week: int) -> Array:
    """A blank, or a date with no row, gets its weekday's mean. Zero would read as "closed" or "free"."""
    observed, weekday = np.isfinite(values), np.arange(len(values)) % week
    members = one_hot(weekday, week).T
    sums, counts = members @ np.nan_to_num(values), members @ observed
    overall = sums.sum(axis=0) / counts.sum(axis=0).clip(1)
    return np.where(observed, values, np.where(counts > 0, sums / counts.clip(1), overall)[weekday])


def _forward_fill(values: Array) -> Array:
    """For past-only columns, where any later row would leak the future."""
    latest = np.maximum.accumulate(np.isfinite(values) * np.arange(len(values))[:, None], axis=0)
    return np.asarray(np.nan_to_num(np.take_along_axis(values, latest, axis=0)))
