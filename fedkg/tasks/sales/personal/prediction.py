"""Joins a history to the rows that are wanted, and forecasts those, a panel at a time."""

from collections.abc import Mapping

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.names import shown
from fedkg.tasks.sales.common.calendar import MAX_HISTORY_YEARS, Array
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.forecaster import Forecaster
from fedkg.tasks.sales.personal.panels import PanelLoader, batches, spans_to_rows
from fedkg.tasks.sales.personal.requests import history_spans

MAX_FUTURE_YEARS = 3


def predict_rows(
    forecaster: Forecaster,
    typical_sales: tuple[float, float, float],
    history: SalesTable,
    future: SalesTable,
    aliases: Mapping[str, str],
) -> tuple[Array, Array]:
    """`Forecaster.distribution` for each future row [3, rows], and which series had no history to use."""
    columns, year = forecaster.features.columns, forecaster.schema.grid.year
    past, coming = PanelLoader(history, columns), PanelLoader(future, columns)
    first, last = coming.periods[future.starts[:-1]], coming.periods[future.starts[1:] - 1]
    for index in np.flatnonzero(last - first > MAX_FUTURE_YEARS * year):
        name = shown(future.series[index])
        raise InputError(f"the future rows of series {name} span over {MAX_FUTURE_YEARS} years")
    spans = np.array([(s.start, s.stop) for s in history_spans(history, future, aliases)], int).reshape(-1, 2)
    rows, owner = spans_to_rows(*spans.T)
    periods, oldest = past.periods[rows], first - MAX_HISTORY_YEARS * year
    observed = np.isfinite(history.sales[rows]) & (periods < first[owner]) & (periods > oldest[owner])
    is_new, origin = np.bincount(owner[observed], minlength=len(first)) == 0, first - year
    np.maximum.at(origin, owner[observed], periods[observed] + 1)
    origin[is_new] = first[is_new]
    read = (periods < first[owner]) & (periods > (origin - MAX_HISTORY_YEARS * year)[owner])
    rows, owner, start = rows[read], owner[read], first.copy()
    np.minimum.at(start, owner, periods[read])
    starts, values = np.searchsorted(owner, np.arange(len(first) + 1)), np.empty((3, len(future)), np.float32)
    keys = zip(start.tolist(), origin.tolist(), (last + 1).tolist(), strict=True)
    for (begin, at, end), members in batches(keys, lambda key: key[2] - key[0]):
        earlier, whose = spans_to_rows(starts[members], starts[members + 1])
        earlier, (wanted, asker) = (
            rows[earlier],
            spans_to_rows(future.starts[members], future.starts[members + 1]),
        )
        panel = past.of_rows(
            begin,
            end,
            np.r_[whose, asker],
            np.r_[past.periods[earlier], coming.periods[wanted]],
            np.r_[history.sales[earlier], np.full(len(wanted), np.nan)],
            {name: np.r_[past.cells[name][earlier], own[wanted]] for name, own in coming.cells.items()},
        )
        windows, new = forecaster.features.windows(panel, np.array([at - begin]), end - at), is_new[members]
        found = forecaster.distribution(windows | {"scale": np.where(new, 1, windows["scale"])})
        found[:, new] = _typical(forecaster, typical_sales)[:, None, None] * found[0, new]
        values[:, wanted] = found[:, asker, coming.periods[wanted] - at]
    return values, is_new


def _typical(forecaster: Forecaster, typical_sales: tuple[float, float, float]) -> Array:
    """The median series, with the widths that take the interval to the first and last decile."""
    median, low, high = typical_sales
    widths = np.array([median - min(low, median / 2), max(high, median * 2) - median])
    return np.append(median, widths / forecaster.uncertainty.stretch)
