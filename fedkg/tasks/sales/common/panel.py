"""Series that span the same consecutive periods, as dense arrays. All features are computed on these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedkg.tasks.sales.common.calendar import MAX_HISTORY_YEARS, Array, Calendar, TimeGrid

MAX_SALES = 1e18


@dataclass(frozen=True)
class Panel:
    """Arrays are [series, periods]. The last period is padding, to which later indices are clipped."""

    calendar: Calendar
    sales: Array
    """NaN where there is no row or a blank, which is not the same as selling nothing."""
    has_row: Array
    cells: Mapping[str, Array]
    """The further columns: numbers with NaN for a blank, or text with "" for one."""

    @classmethod
    def of_rows(
        cls, calendar: Calendar, owner: Array, periods: Array, sales: Array, cells: Mapping[str, Array]
    ) -> Self:
        """`owner` numbers each row's series from 0. Rows before the calendar are left out."""
        kept = periods >= calendar.start
        shape = int(owner.max()) + 1, len(calendar.periods)
        index = owner[kept], periods[kept] - calendar.start

        def on_grid(values: Array, blank: object) -> Array:
            dense = np.full(shape, blank, values.dtype)
            dense[index] = values[kept]
            return dense

        return cls(
            calendar,
            on_grid(sales.astype(float).clip(-MAX_SALES, MAX_SALES), np.nan),
            on_grid(np.ones(len(owner), bool), False),
            {name: on_grid(each, "" if each.dtype == object else np.nan) for name, each in cells.items()},
        )

    @classmethod
    def of_series(cls, grid: TimeGrid, days: Array, sales: Array, cells: Mapping[str, Array]) -> Self:
        """One series' rows, sorted by date."""
        periods = grid.period(days)
        start = int(periods[periods > periods[-1] - MAX_HISTORY_YEARS * grid.year][0])
        calendar = Calendar(grid, start, int(periods[-1]) - start + 2)
        return cls.of_rows(calendar, np.zeros(len(days), int), periods, sales, cells)

    def since(self, index: int) -> "Panel":
        """As if the series had begun later."""
        calendar = Calendar(self.calendar.grid, self.calendar.start + index, self.sales.shape[1] - index)
        cells = {name: values[:, index:] for name, values in self.cells.items()}
        return Panel(calendar, self.sales[:, index:], self.has_row[:, index:], cells)

    def labels(self, name: str | None) -> list[str]:
        """Each series' first label in a text column, case folded; "" if it has none."""
        if name is None or name not in self.cells:
            return [""] * len(self.sales)
        return [next(filter(None, cells), "").casefold() for cells in self.cells[name]]


def gather(values: Array, periods: Array) -> Array:
    """Each series' own `periods` [series, ...] of `values` [series, periods, ...]."""
    return np.asarray(values[np.arange(len(values)).reshape(-1, *[1] * (periods.ndim - 1)), periods])


def over_marked(function: Callable[[Array], Array], values: Array, marked: Array) -> Array:
    """Apply a causal `function` to each series' marked periods, as if consecutive. 0 elsewhere."""
    order = np.argsort(~marked, axis=1, kind="stable")
    packed = function(gather(values, order))
    result = np.empty_like(packed)
    result[np.arange(len(values))[:, None], order] = packed
    result[~marked] = 0
    return result


def trailing_mean(values: Array, count: int) -> Array:
    """The mean of up to `count` earlier periods, on axis 1. The first has none, and gets itself."""
    sums = np.cumsum(values, axis=1)
    sums[:, count:] -= sums[:, :-count].copy()
    counts = np.minimum(np.arange(1, values.shape[1]), count).astype(values.dtype)
    return np.concatenate(
        [values[:, :1], sums[:, :-1] / counts.reshape(-1, *[1] * (values.ndim - 2))], axis=1
    )


def masked_median(values: Array, valid: Array) -> Array:
    """Over the last axis, which is kept with length 1. It is 0 where nothing is valid."""
    ordered, count = np.sort(np.where(valid, values, np.inf), axis=-1), valid.sum(axis=-1, keepdims=True)
    middle = np.take_along_axis(ordered, np.concatenate([(count - 1).clip(0) // 2, count // 2], axis=-1), -1)
    return np.where(count > 0, middle.mean(axis=-1, keepdims=True), 0)
