"""The schema that encodes a panel's columns as numbers."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from fedkg.service.settings import Settings
from fedkg.tasks.sales.common.calendar import TIME_GRIDS, Array, Calendar, TimeGrid, one_hot
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.config import Frequency, SalesSettings, SharedColumn

FLAG_ON = float(np.arcsinh(1))
"""What a flag that is on, or any number at its usual size, is encoded as."""


def bucket_of(text: str, buckets: int) -> int:
    """-1 for a blank."""
    return zlib.crc32(text.casefold().encode(errors="replace")) % buckets if text else -1


class Column(SharedColumn):
    ahead: bool
    """Whether it is known ahead. Otherwise it is past-only."""
    values: tuple[str, ...] | None = None
    """A silo's own vocabulary, in place of hashing. Only the personal track has one."""
    usual: float | None = Field(default=None, gt=0)
    """A silo's usual size of a number, in place of each series' own. Only the personal track has one."""
    country: str | None = None
    """Set where the cells are this country's public holidays, and come from no table."""

    @property
    def width(self) -> int:
        return super().width if self.values is None else len(self.values)

    def blanks(self, shape: int | tuple[int, ...]) -> Array:
        return np.full(shape, np.nan) if self.kind == "number" else np.full(shape, "", object)

    def indicators(self, cells: Array) -> Array:
        texts = cells.ravel().tolist()
        codes = {text: self.code(text) for text in set(texts)}
        index = np.fromiter(map(codes.__getitem__, texts), np.int64, len(texts))
        return one_hot(index.reshape(cells.shape), self.width)

    def code(self, text: str) -> int:
        if self.values is None:
            return bucket_of(text, self.buckets)
        return self.values.index(text.casefold()) if text.casefold() in self.values else -1

    def relative(self, numbers: Array, count: int) -> Array:
        """The log ratio to the usual size, so that the unit does not matter, and linear through zero.

        A series' usual size is the mean of its first `count` values other than zero.
        """
        size = np.nan_to_num(np.abs(numbers))
        first = (size > 0) & (np.cumsum(size > 0, axis=1) <= count)
        usual = self.usual or (size * first).sum(1, keepdims=True) / first.sum(1, keepdims=True).clip(1)
        ratio = size.clip(max=1e4 * usual) / np.maximum(usual, 1e-300)
        return np.asarray(np.sign(numbers) * (FLAG_ON + np.log(ratio.clip(0.5))) * np.minimum(2 * ratio, 1))


@dataclass(frozen=True)
class Series:
    """A panel with its columns encoded."""

    calendar: Calendar
    sales: Array
    """[series, periods]"""
    known_ahead: Array
    """The columns that are known for future dates. [series, periods, channels]"""
    past_only: Array


class FeatureSchema(Settings):
    """What a network reads. A student's columns begin with those that it keeps of its teacher's."""

    frequency: Frequency
    horizon: int
    columns: tuple[Column, ...]
    closures: tuple[tuple[int, bool], ...] = ()
    """Known-ahead channels which, when on or off, mean no sales. Only the personal track has any."""
    version: Literal[1, 2] = 1
    """Weights depend on it. Version 1 takes numbers in their own unit, and outages and spikes as demand."""
    max_regressors: ClassVar[int | None] = None
    """The most that one series' profile fits. Any further ones keep their prior."""

    @classmethod
    def shared(cls, settings: SalesSettings) -> Self:
        columns = (Column(**c.model_dump(), ahead=settings.is_known_ahead(c.name)) for c in settings.shared)
        return cls(
            frequency=settings.frequency, horizon=settings.periods_ahead, columns=tuple(columns), version=2
        )

    @property
    def grid(self) -> TimeGrid:
        return TIME_GRIDS[self.frequency]

    def with_columns(self, columns: Iterable[Column]) -> Self:
        return self.model_copy(update={"columns": tuple(columns), "closures": ()})

    def is_numeric(self, *, ahead: bool) -> list[bool]:
        """For each known-ahead or past-only channel, whether it is a number rather than an indicator."""
        columns = (column for column in self.columns if column.ahead == ahead)
        return [column.kind == "number" and i == 0 for column in columns for i in range(column.width)]

    def encode(self, panel: Panel) -> Series:
        known_ahead = _impute_by_weekday(self.channels(panel, ahead=True), self.grid.week)
        return Series(
            panel.calendar, panel.sales, known_ahead, _forward_fill(self.channels(panel, ahead=False))
        )

    def channels(self, panel: Panel, *, ahead: bool) -> Array:
        """The known-ahead or the past-only columns, with NaN where unknown. [series, periods, channels]"""
        encoded = [self._encode(column, panel) for column in self.columns if column.ahead == ahead]
        values = np.concatenate([np.empty((*panel.sales.shape, 0)), *encoded], axis=-1, dtype=np.float32)
        values[~panel.has_row] = np.nan
        return values

    def _encode(self, column: Column, panel: Panel) -> Array:
        cells = panel.cells[column.name] if column.name in panel.cells else column.blanks(panel.sales.shape)
        if column.kind == "text":
            return column.indicators(cells)
        numbers = cells.clip(column.low, column.high)
        # Any value of a past-only column after its first would leak into earlier windows.
        count = self.grid.month if column.ahead else 1
        values = np.arcsinh(numbers) if self.version == 1 else column.relative(numbers, count)
        return np.stack([values, np.isnan(cells)], axis=-1)

    def blank_panel(self) -> Panel:
        """A series with no data, from which to read the shapes of this schema's features."""
        return Panel.of_series(self.grid, np.zeros(1, int), np.full(1, np.nan), {})


def _impute_by_weekday(values: Array, week: int) -> Array:
    """A blank, or a date with no row, gets its weekday's mean. Zero would read as "closed" or "free"."""
    observed, weekday = np.isfinite(values), np.arange(values.shape[1]) % week
    members = one_hot(weekday, week).T
    sums, counts = members @ np.where(observed, values, 0), members @ observed.astype(np.float32)
    overall = sums.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True).clip(1)
    return np.where(observed, values, np.where(counts > 0, sums / counts.clip(1), overall)[:, weekday])


def _forward_fill(values: Array) -> Array:
    """For past-only columns, where any later row would leak the future."""
    latest = np.maximum.accumulate(np.isfinite(values) * np.arange(values.shape[1])[:, None], axis=1)
    return np.asarray(np.nan_to_num(np.take_along_axis(values, latest, axis=1)))
