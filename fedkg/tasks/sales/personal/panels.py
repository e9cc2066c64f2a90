"""Cuts panels out of a silo's table, so that series with the same dates are computed together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

import numpy as np

from fedkg.tasks.sales.common.calendar import MAX_HISTORY_YEARS, TIME_GRIDS, Array, Calendar
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.series import Column
from fedkg.tasks.sales.data.table import SalesTable

Key = TypeVar("Key", bound=Hashable)

_PERIODS_PER_BATCH = 16_000

_calendar = lru_cache(maxsize=128)(Calendar)
"""A silo's series mostly share their dates. The shared track, where no unit may fill a cache, has none."""


def batches(keys: Iterable[Key], periods: Callable[[Key], int]) -> Iterator[tuple[Key, Array]]:
    """The positions of equal keys, in batches of bounded memory. `periods` is the size of one of them."""
    members = defaultdict(list)
    for position, key in enumerate(keys):
        members[key].append(position)
    for key, positions in members.items():
        size = max(_PERIODS_PER_BATCH // max(periods(key), 1), 1)
        for start in range(0, len(positions), size):
            yield key, np.array(positions[start : start + size])


def spans_to_rows(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Every row of the spans, and the position of its span."""
    owner = np.repeat(np.arange(len(starts)), ends - starts)
    return np.arange(len(owner)) + (ends - np.cumsum(ends - starts))[owner], owner


class PanelLoader:
    def __init__(self, table: SalesTable, columns: Mapping[str, Column]) -> None:
        self.table, self.grid = table, TIME_GRIDS[table.frequency]
        self.periods = self.grid.period(table.day)
        self.cells = {name: table.column(name, c.kind) for name, c in columns.items() if not c.country}
        self._holidays = [column for column in columns.values() if column.country]

    def span(self, index: int) -> tuple[int, int]:
        """A series' first period that is read, and the period after its last."""
        own = self.periods[self.table.starts[index] : self.table.starts[index + 1]]
        return int(own[np.searchsorted(own, own[-1] - MAX_HISTORY_YEARS * self.grid.year + 1)]), int(
            own[-1]
        ) + 1

    def panel(self, indices: Array, start: int, end: int) -> Panel:
        rows, owner = spans_to_rows(self.table.starts[indices], self.table.starts[indices + 1])
        cells = {name: values[rows] for name, values in self.cells.items()}
        return self.of_rows(start, end, owner, self.periods[rows], self.table.sales[rows], cells)

    def of_rows(
        self, start: int, end: int, owner: Array, periods: Array, sales: Array, cells: Mapping[str, Array]
    ) -> Panel:
        """With the public holidays beside the table's columns."""
        panel = Panel.of_rows(_calendar(self.grid, start, end - start + 1), owner, periods, sales, cells)
        if not self._holidays:
            return panel
        from fedkg.tasks.sales.common.public_holidays import holiday_names

        added = {}
        for column in self._holidays:
            names = holiday_names(column.country or "", panel.calendar)
            values = names if column.kind == "text" else (names != "").astype(float)
            added[column.name] = np.broadcast_to(values, panel.sales.shape)
        return replace(panel, cells={**panel.cells, **added})
