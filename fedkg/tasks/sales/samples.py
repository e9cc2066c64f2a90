"""A silo's windows, split by time into those to learn from and the latest ones to validate on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedkg.tasks.sales.periods import P, YEARS_KEPT, Array
from fedkg.tasks.sales.series import Layout, Series
from fedkg.tasks.sales.table import SalesTable
from fedkg.tasks.sales.teacher import blank_series
from fedkg.tasks.sales.windows import Windows, join, take, windows


class Rows:
    """A table's rows, series by series, in one layout."""

    def __init__(self, table: SalesTable, layout: Layout) -> None:
        self.table, self.layout = table, layout
        self.cells = {column.name: table.column(column.name, column.kind) for column in layout.columns}

    def span(self, index: int) -> slice:
        return slice(self.table.starts[index], self.table.starts[index + 1])

    def series(self, index: int) -> Series:
        span = self.span(index)
        cells = {name: values[span] for name, values in self.cells.items()}
        return self.layout.series(self.table.day[span], self.table.sales[span], cells)


@dataclass(frozen=True)
class Split:
    """Which origins to take. Any model can be run on the same split, whatever its columns."""

    table: SalesTable
    horizon: int
    cutoff: int
    """The first period held out for validation."""
    origins: dict[int, Array]
    """For some of the series, rising periods."""

    @classmethod
    def draw(cls, table: SalesTable, layout: Layout, seed: int) -> Self:
        """Take windows with about so many periods to learn from, however large the table is."""
        clock, horizon, rng, periods = (
            layout.clock,
            layout.horizon,
            np.random.default_rng(seed),
            P.get("periods", 60000),
        )
        figures = np.flatnonzero(np.isfinite(table.sales))
        when, owner = clock.period(table.day[figures]), table.owner[figures]
        if not len(figures):
            return cls(table, horizon, 0, {})
        end = int(when.max()) + 1
        held_out = min(max((end - int(when.min())) // 5, 1), max(clock.year // 2, 2 * horizon))
        cutoff = end - held_out
        count = min(max(periods // horizon, 200), periods // 10)
        present, starts, lengths = np.unique(owner, return_index=True, return_counts=True)
        chosen = np.sort(rng.permutation(len(present))[: count // 32])
        each = count // len(chosen)
        origins = {}
        for i in chosen:
            own = when[starts[i] : starts[i] + lengths[i]]
            own = own[own > own[-1] - (YEARS_KEPT * clock.year - clock.month)][1:]
            early, late = own[own < cutoff], own[own >= cutoff]
            # Later origins are likelier, as their histories are most like those of real forecasts.
            order = np.argsort(rng.exponential(size=len(early)) / np.arange(1, len(early) + 1))
            stride = max(-(-len(late) // (each // 4)), 1)
            origins[int(present[i])] = np.r_[
                np.sort(early[order[:each]]), late[rng.integers(stride) :: stride]
            ]
        return cls(table, horizon, cutoff, {i: at for i, at in origins.items() if len(at)})

    def latest(self) -> Self:
        """Only the validation windows."""
        origins = {index: at[at >= self.cutoff] for index, at in self.origins.items()}
        return replace(self, origins={index: at for index, at in origins.items() if len(at)})

    def windows(self, layout: Layout, prior: Array) -> Windows:
        """Each also has its `series`, `origin`, true `sales` and the seasonal `naive` forecast."""
        rows = Rows(self.table, layout)
        nothing = take(
            self._windows(blank_series(layout), -1, np.ones(1, int), layout, prior), np.zeros(1, bool)
        )
        parts = (self._windows(rows.series(i), i, at, layout, prior) for i, at in self.origins.items())
        return join([nothing, *parts])

    def _windows(self, series: Series, index: int, origins: Array, layout: Layout, prior: Array) -> Windows:
        at, leads = (origins - series.start).clip(0, len(series.sales) - 1), np.arange(self.horizon)
        seen = windows(series, layout, prior, at, self.horizon)
        # A window to learn from must not reach into the validation periods.
        seen["known"] *= (origins[:, None] >= self.cutoff) | (origins[:, None] + leads < self.cutoff)
        season = series.clock.season
        # The series ends in a period with no figure, which stands in for any outside it.
        a_season_ago = (at[:, None] - season + leads % season).clip(-1)
        naive = np.where(
            np.isfinite(series.sales[a_season_ago]), series.sales[a_season_ago], series.sales[at - 1, None]
        )
        return seen | {
            "series": np.full(len(origins), index),
            "origin": origins,
            "sales": series.sales[(at[:, None] + leads).clip(max=len(series.sales) - 1)],
            "naive": np.nan_to_num(naive),
        }
