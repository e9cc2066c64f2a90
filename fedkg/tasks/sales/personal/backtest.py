"""Rolling-origin evaluation of a model on a history, beside naive forecasts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedkg.errors import InputError
from fedkg.task.result import Result
from fedkg.tasks.sales.common.calendar import TIME_GRIDS, Array
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal import metrics
from fedkg.tasks.sales.personal.results import Forecast

DEFAULT_ORIGINS, MAX_ORIGINS = 3, 100
_SCORES = ("wape", "bias", "rmsse", "coverage")


@dataclass(frozen=True, eq=False, repr=False)
class Backtest(Result):
    """One entry for each method: the model, then the naive ones."""

    method: Array
    wape: Array
    bias: Array
    """Forecasts less sales, over sales. It is positive where forecasts were too high."""
    rmsse: Array
    coverage: Array
    """The share of sales within the 80% interval. NaN for a method that gives none."""
    rows: int
    """How many were scored."""
    origins: tuple[str, ...]
    """The first date of each forecast."""

    def columns(self) -> dict[str, Array]:
        scores = {name: getattr(self, name).round(4) for name in _SCORES}
        return {"method": self.method, **scores, "rows": np.full(len(self.method), self.rows)}

    def dates(self) -> dict[str, Array]:
        return {}


def choose_origins(table: SalesTable, horizon: int, count: int | None, unseen_from: int | None) -> list[int]:
    """The last horizons, one after another. By default only those that the model has not trained on."""
    if count is not None and not 1 <= count <= MAX_ORIGINS:
        raise InputError(f"the number of origins must be from 1 to {MAX_ORIGINS}, not {count}")
    periods = TIME_GRIDS[table.frequency].period(table.day[np.isfinite(table.sales)])
    end, first = (int(periods.max()) + 1, int(periods.min())) if len(periods) else (0, 0)
    if (room := (end - first - 1) // horizon) < (count or 1):
        raise InputError(
            f"the history spans {end - first} periods, too few for {count or 1} forecast(s) of {horizon};"
            " shorten the horizon, or use fewer origins"
        )
    unseen = room if unseen_from is None else (end - unseen_from) // horizon
    return [
        end - back * horizon for back in range(count or max(min(DEFAULT_ORIGINS, room, unseen), 1), 0, -1)
    ]


def backtest(
    table: SalesTable,
    horizon: int,
    origins: Sequence[int],
    forecast: Callable[[int, SalesTable, SalesTable], Forecast],
) -> Backtest:
    """`forecast(origin, history, future)`. Only series with sales before an origin are scored after it."""
    grid, owner = TIME_GRIDS[table.frequency], table.owner
    periods, observed = grid.period(table.day), np.isfinite(table.sales)
    seasons = {"naive": 1, "seasonal naive": grid.week if grid.week > 1 else grid.year}
    seasons |= {"last year": grid.year} if grid.week > 1 else {}
    scored, parts, first_dates = [], [], []
    for origin in origins:
        earlier = periods < origin
        begun = np.isin(owner, owner[earlier & observed])
        wanted = begun & ~earlier & (periods < origin + horizon)
        if not (wanted & observed).any():
            continue
        future = replace(table.select(wanted), sales=np.full(wanted.sum(), np.nan))
        said = forecast(origin, table.select(earlier), future)
        naive = (
            _naive(table, periods, earlier & observed, wanted, origin, each) for each in seasons.values()
        )
        parts.append(np.stack([said.lower, said.upper, said.forecast, *naive]))
        scored.append(np.flatnonzero(wanted))
        first_dates.append(str(said.day.min()))
    if not parts:
        raise InputError("no series has sales both before and after an origin, so there is nothing to score")
    rows, (lower, upper, *forecasts) = np.concatenate(scored), np.concatenate(parts, axis=1)
    actual, scale = table.sales[rows], _mean_squared_step(table, observed & (periods < origins[0]))
    return Backtest(
        method=np.array(["model", *seasons], object),
        wape=np.array([metrics.wape(actual, each) for each in forecasts]),
        bias=np.array([metrics.bias(actual, each) for each in forecasts]),
        rmsse=np.array(
            [
                metrics.mean(np.sqrt(_series_means(owner[rows], (each - actual) ** 2, len(scale)) / scale))
                for each in forecasts
            ]
        ),
        coverage=np.r_[metrics.coverage(actual, lower, upper), np.full(len(seasons), np.nan)],
        rows=int(np.isfinite(actual).sum()),
        origins=tuple(first_dates),
    )


def _naive(table: SalesTable, periods: Array, known: Array, wanted: Array, origin: int, season: int) -> Array:
    """The last season again, with the series' last sales where that is unknown."""
    width, owner = int(np.ptp(periods)) + season + 1, table.owner.astype(np.int64)
    keys, sales, series = (owner * width + periods)[known], table.sales[known], owner[wanted] * width
    lagged = series + origin - season + (periods[wanted] - origin) % season
    at = np.searchsorted(keys, lagged).clip(max=len(keys) - 1)
    return np.where(keys[at] == lagged, sales[at], sales[np.searchsorted(keys, series + origin) - 1])


def _series_means(owner: Array, values: Array, count: int) -> Array:
    known = np.isfinite(values)
    counts = np.bincount(owner[known], minlength=count)
    return np.asarray(np.bincount(owner[known], values[known], count) / np.where(counts > 0, counts, np.nan))


def _mean_squared_step(table: SalesTable, known: Array) -> Array:
    """RMSSE's scale for each series, from its first sale on. NaN if it never changed."""
    sold = np.cumsum(table.sales > 0)
    known = known & (sold > np.r_[0, sold][table.starts[:-1]][table.owner])
    owner, sales = table.owner[known], table.sales[known]
    scale = _series_means(
        owner[1:], np.where(np.diff(owner) == 0, np.diff(sales) ** 2, np.nan), len(table.series)
    )
    return np.where(scale > 0, scale, np.nan)
