"""Past sales by group of a silo's series. The model keeps them, so one series can be forecast alone."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedkg.tasks.sales.common.calendar import MAX_HISTORY_YEARS, TIME_GRIDS, Array
from fedkg.tasks.sales.common.panel import MAX_SALES, Panel
from fedkg.tasks.sales.config import SalesSettings
from fedkg.tasks.sales.data.attributes import finest_attribute
from fedkg.tasks.sales.data.table import SalesTable

_MIN_SERIES = 3  # A smaller group would hold nearly one series' own sales.
_MAX_GROUPS = 2000


@dataclass(frozen=True)
class Peers:
    column: str | None
    """The attribute that forms the groups."""
    labels: tuple[str, ...]
    start: int
    """The period of the first index."""
    index: Array
    """Sales over their series' means, or NaN. The last row is the whole silo's. [labels + 1, periods]"""

    @classmethod
    def of(cls, table: SalesTable, settings: SalesSettings) -> Self:
        """Grouped by the table's finest attribute."""
        grid = TIME_GRIDS[table.frequency]
        shared = {table.find(column.name): column for column in settings.shared}
        texts = [
            shared[name].name if name in shared else name
            for name in table.texts
            if name not in shared or shared[name].kind == "text"
        ]
        min_series = max(_MIN_SERIES, -(-len(table.series) // _MAX_GROUPS))
        column = finest_attribute([table], texts, min_series=min_series)
        cells = table.column(column, "text")[table.starts[:-1]] if column else [""] * len(table.series)
        labels, group = np.unique(
            np.array([label.casefold() for label in cells], object), return_inverse=True
        )
        periods, kept = grid.period(table.day), table.sales > 0 if grid.week > 1 else table.sales >= 0
        if not kept.any():
            return cls(None, (), 0, np.full((1, 1), np.nan, np.float32))
        # By a high quantile, so that a mistyped date cannot push the real ones out.
        end = min(periods[kept].max(), int(np.quantile(periods[kept], 0.99)) + grid.year) + 1
        start = max(periods[kept].min(), end - MAX_HISTORY_YEARS * grid.year)
        kept &= (periods >= start) & (periods < end)
        owner, sales = table.owner[kept], table.sales[kept].clip(max=MAX_SALES)
        mean = (np.bincount(owner, sales) / np.bincount(owner).clip(1))[owner] + 1e-300
        # Larger series are less noisy. Square roots keep one series' spike from moving its group.
        weights, cell = np.sqrt(mean), group[owner] * (end - start) + periods[kept] - start
        parts = (weights * np.sqrt(sales / mean), weights, None)
        sums = np.stack([np.bincount(cell, each, len(labels) * (end - start)) for each in parts])
        sums = sums.reshape(3, len(labels), -1)
        roots, weights, counts = np.concatenate([sums, sums.sum(axis=1, keepdims=True)], axis=1)
        index = np.where(counts >= _MIN_SERIES, (roots / np.maximum(weights, 1e-300)) ** 2, np.nan)
        index = np.where(np.isfinite(index).any(axis=1, keepdims=True), index, index[-1])
        # Evens out weekdays and promotions, which each series' own profile has.
        smooth = centred_mean(index, grid.month) if grid.week > 1 else index
        return cls(column, tuple(labels), int(start), smooth.astype(np.float32))

    def groups(self, panel: Panel) -> Array:
        rows = {label: row for row, label in enumerate(self.labels)}
        return np.array([rows.get(label, len(rows)) for label in panel.labels(self.column)])

    def sales(self, groups: Array, periods: Array) -> Array:
        """[groups, periods]"""
        index = periods - self.start
        inside = (index >= 0) & (index < self.index.shape[1])
        return np.where(inside, self.index[groups][:, index * inside], np.nan)


def centred_mean(values: Array, count: int) -> Array:
    """Of the known values among `count` periods, on axis 1."""
    padded = np.pad(values, ((0, 0), (count // 2, count - count // 2 - 1)), constant_values=np.nan)
    spans = np.lib.stride_tricks.sliding_window_view(padded, count, axis=1)
    known = np.isfinite(spans).sum(axis=-1)
    return np.where(known > 0, np.nansum(spans, axis=-1) / known.clip(1), np.nan)
