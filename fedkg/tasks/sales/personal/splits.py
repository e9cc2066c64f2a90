"""Samples a silo's forecast origins, and splits them by time into training and validation."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from fedkg.tasks.sales.common.calendar import MAX_HISTORY_YEARS, Array, TimeGrid
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.common.windows import Windows, by_window, concatenate, select
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.panels import PanelLoader, batches

# Tuned. A silo's training windows hold about `_TARGETS` periods to forecast, and more where series are many.
_TARGETS, _MAX_TARGETS, _MIN_WINDOWS, _MAX_WINDOWS = 72_000, 240_000, 400, 24_000
_WINDOWS_PER_SERIES, _MIN_WINDOWS_PER_SERIES = 6, 2
_MAX_PERIODS = 1_000_000  # Of all the series whose windows are built.
_MIN_DRAWS = 24  # Series that share a panel share their origins, so a panel holds only a part of a silo.

WindowMaker: TypeAlias = Callable[[Panel, Array, int], Windows]
"""(panel, origins, leads) to the windows of each series in turn."""


@dataclass(frozen=True)
class ValidationSplit:
    """Holds only origins, so that models with different columns can be compared on the same split."""

    table: SalesTable
    horizon: int
    cutoff: int
    """The first period held out for validation."""
    origins: dict[int, Array]
    """Ascending periods, by the index of each sampled series."""
    tested: range = range(0)
    """The last periods. The trial model is not even chosen on them, so that they can measure the gain."""

    @classmethod
    def sample(cls, table: SalesTable, schema: FeatureSchema, seed: int) -> Self:
        """Every series gets windows, unless the silo has so many that a sample of them fills the limits."""
        grid, horizon, rng = schema.grid, schema.horizon, np.random.default_rng(seed)
        observed = np.isfinite(table.sales)
        if not observed.any():
            return cls(table, horizon, 0, {})
        periods = grid.period(table.day[observed])
        end = int(periods.max()) + 1
        cutoff = end - min(max((end - int(periods.min())) // 5, 1), max(grid.year // 2, 2 * horizon))
        present, starts = np.unique(table.owner[observed], return_index=True)
        targets = min(max(_WINDOWS_PER_SERIES * len(present) * horizon, _TARGETS), _MAX_TARGETS)
        count = min(max(targets // horizon, _MIN_WINDOWS), _MAX_WINDOWS)
        first, last = periods[starts], periods[np.r_[starts[1:], len(periods)] - 1]
        first = np.maximum(first, last - MAX_HISTORY_YEARS * grid.year + grid.month)
        order = rng.permutation(len(present))[: count // _MIN_WINDOWS_PER_SERIES]
        chosen = order[np.cumsum((last - first)[order]) <= _MAX_PERIODS]
        count //= len(chosen)
        # All series share the held-out origins, so that their errors can be compared date by date.
        late = np.unique(np.linspace(cutoff, end, max(count // 4, 2), endpoint=False).astype(int))
        alike, origins = defaultdict(list), dict[int, Array]()
        for i in chosen:
            alike[first[i], last[i]].append(int(present[i]))
        size = max(len(chosen) // _MIN_DRAWS, 1)
        for (begin, finish), members in alike.items():
            for at in range(0, len(members), size):
                early = _draw_origins(np.arange(begin + 1, min(finish + 1, cutoff)), count, rng)
                if len(own := np.r_[early, late[(late > begin) & (late <= finish)]]):
                    origins.update((index, own) for index in members[at : at + size])
        tested = range(end - int(grid.held_back(end - periods.min())), end)
        return cls(table, horizon, cutoff, dict(sorted(origins.items())), tested)

    def is_tested(self, periods: Array) -> Array:
        return (periods >= self.tested.start) & (periods < self.tested.stop)

    def training(self, windows: Windows) -> Windows:
        """What the trial model learns from."""
        return labelled(without_targets(windows, target_periods(windows) >= self.cutoff))

    def untested(self, windows: Windows) -> Windows:
        return without_targets(windows, self.is_tested(target_periods(windows)))

    def held_out(self) -> Self:
        origins = {index: own[own >= self.cutoff] for index, own in self.origins.items()}
        return replace(self, origins={index: own for index, own in origins.items() if len(own)})

    def panels(self, loader: PanelLoader) -> Iterator[tuple[Array, Panel, Array]]:
        """Series' indices, their panel, and their origins as indices into it."""
        indices = np.array(list(self.origins), int)
        keys = [(*loader.span(index), own.tobytes()) for index, own in self.origins.items()]
        for (start, end, _), members in batches(
            keys, lambda key: (key[1] - key[0]) * (1 + len(key[2]) // 64)
        ):
            panel = loader.panel(indices[members], start, end)
            yield indices[members], panel, (self.origins[indices[members[0]]] - start).clip(0, end - start)

    def windows(self, loader: PanelLoader, make: WindowMaker) -> Windows:
        """Each also has its `series`, `origin`, unscaled `sales` and `seasonal_naive` forecast."""
        leads = np.arange(self.horizon)

        def of_panel(indices: Array, panel: Panel, starts: Array) -> Windows:
            sales, origins = panel.sales, starts[:, None] + panel.calendar.start
            windows = make(panel, starts, self.horizon)
            series, origin = np.meshgrid(indices, origins, indexing="ij")
            return windows | by_window(
                series=series,
                origin=origin,
                sales=sales[:, (starts[:, None] + leads).clip(max=sales.shape[1] - 1)],
                seasonal_naive=naive_forecast(sales, starts, self.horizon, season_of(loader.grid)),
            )

        blank = Panel.of_series(loader.grid, np.zeros(1, int), np.full(1, np.nan), {})
        empty = select(of_panel(np.zeros(1, int), blank, np.ones(1, int)), np.zeros(1, bool))
        windows = concatenate([empty, *(of_panel(*each) for each in self.panels(loader))])
        return select(windows, np.argsort(windows["series"], kind="stable"))


def target_periods(windows: Windows) -> Array:
    """[windows, leads]"""
    return np.asarray(windows["origin"][:, None] + np.arange(windows["mask"].shape[1]))


def without_targets(windows: Windows, hidden: Array) -> Windows:
    return windows | {"mask": windows["mask"] * ~hidden, "sales": np.where(hidden, np.nan, windows["sales"])}


def labelled(windows: Windows) -> Windows:
    return select(windows, np.flatnonzero(windows["mask"].any(axis=1)))


def season_of(grid: TimeGrid) -> int:
    return grid.week if grid.week > 1 else grid.year


def naive_forecast(sales: Array, origins: Array, leads: int, season: int) -> Array:
    """The latest known sales at the same point of the season, or else at any. [series, origins, leads]"""
    lags = origins[:, None] - season + np.arange(leads) % season
    seasonal = np.where(lags >= 0, _carried_forward(sales, season)[:, lags.clip(0)], np.nan)
    latest = np.where(origins > 0, _carried_forward(sales, 1)[:, origins - 1], np.nan)
    return np.asarray(np.nan_to_num(np.where(np.isnan(seasonal), latest[..., None], seasonal)))


def _carried_forward(sales: Array, step: int) -> Array:
    """Each unknown value from the latest known one that lies a multiple of `step` before it."""
    series, periods = sales.shape
    cycles = np.pad(sales, ((0, 0), (0, -periods % step)), constant_values=np.nan).reshape(series, -1, step)
    latest = np.maximum.accumulate(np.isfinite(cycles) * np.arange(cycles.shape[1])[:, None], axis=1)
    return np.take_along_axis(cycles, latest, 1).reshape(series, -1)[:, :periods]


def _draw_origins(periods: Array, count: int, rng: np.random.Generator) -> Array:
    """Later origins are more like those of real forecasts."""
    return np.sort(periods[weighted_sample(np.arange(1, len(periods) + 1), count, rng)])


def weighted_sample(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` indices, without replacement (Efraimidis and Spirakis)."""
    return np.argsort(rng.exponential(size=len(weights)) / weights)[:count]
