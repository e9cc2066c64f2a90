"""Samples a silo's forecast origins, and splits them by time into training and validation."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from fedkg.tasks.sales.common.calendar import MAX_HISTORY_YEARS, Array, Calendar, TimeGrid
from fedkg.tasks.sales.common.seasonal_profile import Prior
from fedkg.tasks.sales.common.series import FeatureSchema, Series
from fedkg.tasks.sales.common.windows import Windows, build_windows, concatenate, select
from fedkg.tasks.sales.data.table import SalesTable

# Tuned. A silo's windows hold about `_TARGETS` periods to forecast, within the limits on their number.
_TARGETS, _MIN_WINDOWS, _MAX_WINDOWS, _MIN_WINDOWS_PER_SERIES = 60_000, 400, 2400, 32

cached_calendar = lru_cache(maxsize=16)(Calendar)
"""A silo's series mostly share their dates. The shared track, where no unit may fill a cache, has none."""


class SeriesLoader:
    """Gives a table's series by index, with the columns of one schema."""

    def __init__(self, table: SalesTable, schema: FeatureSchema) -> None:
        self.table, self.schema = table, schema
        self.cells = {column.name: table.column(column.name, column.kind) for column in schema.columns}

    def span(self, index: int) -> slice:
        return slice(self.table.starts[index], self.table.starts[index + 1])

    def series(self, index: int) -> Series:
        span = self.span(index)
        cells = {name: values[span] for name, values in self.cells.items()}
        return self.schema.series(self.table.day[span], self.table.sales[span], cells, cached_calendar)


@dataclass(frozen=True)
class ValidationSplit:
    """Holds only origins, so that models with different columns can be compared on the same split."""

    table: SalesTable
    horizon: int
    cutoff: int
    """The first period held out for validation."""
    origins: dict[int, Array]
    """Ascending periods, by the index of each sampled series."""

    @classmethod
    def sample(cls, table: SalesTable, schema: FeatureSchema, seed: int) -> Self:
        """A sample of bounded size, however large the table is."""
        grid, horizon, rng = schema.grid, schema.horizon, np.random.default_rng(seed)
        observed = np.isfinite(table.sales)
        if not observed.any():
            return cls(table, horizon, 0, {})
        periods = grid.period(table.day[observed])
        end = int(periods.max()) + 1
        cutoff = end - min(max((end - int(periods.min())) // 5, 1), max(grid.year // 2, 2 * horizon))
        count = min(max(_TARGETS // horizon, _MIN_WINDOWS), _MAX_WINDOWS)
        present, starts = np.unique(table.owner[observed], return_index=True)
        by_series = np.split(periods, starts[1:])
        chosen = np.sort(rng.permutation(len(present))[: count // _MIN_WINDOWS_PER_SERIES])
        count //= len(chosen)
        origins = {int(present[i]): _draw_origins(by_series[i], grid, cutoff, count, rng) for i in chosen}
        return cls(table, horizon, cutoff, {index: own for index, own in origins.items() if len(own)})

    def held_out(self) -> Self:
        origins = {index: own[own >= self.cutoff] for index, own in self.origins.items()}
        return replace(self, origins={index: own for index, own in origins.items() if len(own)})

    def windows(self, schema: FeatureSchema, prior: Prior) -> Windows:
        """Each also has its `series`, `origin`, unscaled `sales` and `seasonal_naive` forecast."""
        loader, leads = SeriesLoader(self.table, schema), np.arange(self.horizon)
        season = schema.grid.week if schema.grid.week > 1 else schema.grid.year

        def of_series(series: Series, index: int, origins: Array) -> Windows:
            sales, last = series.sales, len(series.sales) - 1
            starts = (origins - series.calendar.start).clip(0, last)
            windows = build_windows(series, schema, prior, starts, self.horizon)
            # A training window must not reach into the validation periods.
            windows["mask"] *= (origins[:, None] >= self.cutoff) | (origins[:, None] + leads < self.cutoff)
            lagged = sales[(starts[:, None] - season + leads % season).clip(-1)]
            return windows | {
                "series": np.full(len(origins), index),
                "origin": origins,
                "sales": sales[(starts[:, None] + leads).clip(max=last)],
                "seasonal_naive": np.nan_to_num(np.where(np.isnan(lagged), sales[starts - 1, None], lagged)),
            }

        empty = select(of_series(schema.blank_series(), -1, np.ones(1, int)), np.zeros(1, bool))
        return concatenate([empty, *(of_series(loader.series(i), i, own) for i, own in self.origins.items())])


def _draw_origins(periods: Array, grid: TimeGrid, cutoff: int, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` of a series' periods before the cutoff, and a quarter as many from it on."""
    periods = periods[periods > periods[-1] - MAX_HISTORY_YEARS * grid.year + grid.month][1:]
    early, late = periods[periods < cutoff], periods[periods >= cutoff]
    # Weighted sampling without replacement. Later origins have histories most like those of real forecasts.
    order = np.argsort(rng.exponential(size=len(early)) / np.arange(1, len(early) + 1))
    return np.sort(np.r_[early[order[:count]], rng.permutation(late)[: count // 4]])
