"""A silo's windows, split by time into those to learn from and the latest ones to validate on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedkg.tasks.sales.common.calendar import YEARS_KEPT, Array, Clock
from fedkg.tasks.sales.common.seasonal_profile import Prior
from fedkg.tasks.sales.common.series import Layout, Series
from fedkg.tasks.sales.common.teacher import blank_series
from fedkg.tasks.sales.common.windows import Windows, join, take, windows
from fedkg.tasks.sales.data.table import SalesTable

_PERIODS = 60_000
"""About so many periods to forecast, over all of a silo's windows."""
_LEAST_WINDOWS, _MAX_WINDOWS = 400, 2400
_LEAST_EACH = 32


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
        """A sample of bounded size, however large the table is."""
        clock, horizon, rng = layout.clock, layout.horizon, np.random.default_rng(seed)
        figures = np.isfinite(table.sales)
        if not figures.any():
            return cls(table, horizon, 0, {})
        when = clock.period(table.day[figures])
        end = int(when.max()) + 1
        cutoff = end - min(max((end - int(when.min())) // 5, 1), max(clock.year // 2, 2 * horizon))
        count = min(max(_PERIODS // horizon, _LEAST_WINDOWS), _MAX_WINDOWS)
        present, starts = np.unique(table.owner[figures], return_index=True)
        ends = np.r_[starts[1:], len(when)]
        chosen = np.sort(rng.permutation(len(present))[: count // _LEAST_EACH])
        origins = {
            int(present[i]): _origins(when[starts[i] : ends[i]], clock, cutoff, count // len(chosen), rng)
            for i in chosen
        }
        return cls(table, horizon, cutoff, {i: at for i, at in origins.items() if len(at)})

    def latest(self) -> Self:
        """Only the validation windows."""
        origins = {index: at[at >= self.cutoff] for index, at in self.origins.items()}
        return replace(self, origins={index: at for index, at in origins.items() if len(at)})

    def windows(self, layout: Layout, prior: Prior) -> Windows:
        """Each also has its `series`, `origin`, true `sales` and the seasonal `naive` forecast."""
        rows = Rows(self.table, layout)
        nothing = take(
            self._windows(blank_series(layout), -1, np.ones(1, int), layout, prior), np.zeros(1, bool)
        )
        parts = (self._windows(rows.series(i), i, at, layout, prior) for i, at in self.origins.items())
        return join([nothing, *parts])

    def _windows(self, series: Series, index: int, origins: Array, layout: Layout, prior: Prior) -> Windows:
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


def _origins(periods: Array, clock: Clock, cutoff: int, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` of a series' periods before the cutoff, and a quarter as many from it on."""
    periods = periods[periods > periods[-1] - YEARS_KEPT * clock.year + clock.month][1:]
    early, late = periods[periods < cutoff], periods[periods >= cutoff]
    # Later origins are likelier, as their histories are most like those of real forecasts.
    order = np.argsort(rng.exponential(size=len(early)) / np.arange(1, len(early) + 1))
    return np.sort(np.r_[early[order[:count]], rng.permutation(late)[: count // 4]])
