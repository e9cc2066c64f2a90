"""Future rows that the user does not write: the periods after a history, and scenarios."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.names import key, shown
from fedkg.tasks.sales.common.calendar import TIME_GRIDS, Array
from fedkg.tasks.sales.common.panel import masked_median
from fedkg.tasks.sales.common.series import Column
from fedkg.tasks.sales.config import PERIOD_NAMES
from fedkg.tasks.sales.data.attributes import series_labels
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.prediction import MAX_FUTURE_YEARS

_log = logging.getLogger(__name__)

BASE = "base"
MAX_ROWS, MAX_SCENARIOS = 50_000_000, 16
_OFTEN_ZERO = 0.05

Changes: TypeAlias = Mapping[str, float | str]
"""By column: a number, a label, or a relative change such as "-10%"."""


def check_horizon(horizon: int, table: SalesTable) -> None:
    most = MAX_FUTURE_YEARS * TIME_GRIDS[table.frequency].year
    if not isinstance(horizon, int | np.integer) or not 1 <= horizon <= most:
        raise InputError(
            f"the horizon must be from 1 to {most} {PERIOD_NAMES[table.frequency]}s, not {horizon}"
        )


def following_rows(history: SalesTable, horizon: int, known_ahead: list[Column]) -> SalesTable:
    """Each series in the `horizon` periods after the history's last sales.

    A known-ahead cell comes from the history's row for that period, if it has one. Otherwise it is assumed.
    """
    check_horizon(horizon, history)
    grid, count, observed = TIME_GRIDS[history.frequency], len(history.series), np.isfinite(history.sales)
    if not observed.any():
        raise InputError(
            "the history has no sales, so it has no last date to go on from; give the future rows"
        )
    if count * horizon > MAX_ROWS:
        raise InputError(f"{count:,} series by {horizon} periods are over {MAX_ROWS:,} rows; ask for fewer")
    last = history.day[observed].max(keepdims=True)
    days = grid.later(last, np.arange(1, horizon + 1)).astype(np.int32)
    lead = grid.period(history.day) - grid.period(days[:1])
    planned, past = (lead >= 0) & (lead < horizon), history.select(lead < 0)
    having = np.isin(np.arange(count), history.owner[lead < 0])
    cells = {}
    for column in known_ahead:
        values = column.blanks((count, horizon))
        values[having] = _assumed(past, column, grid.month)[:, None]
        values[history.owner[planned], lead[planned]] = history.column(column.name, column.kind)[planned]
        cells[column.name] = values.ravel()
    if known_ahead and planned.sum() < count * horizon:
        names = ", ".join(column.name for column in known_ahead)
        _log.warning("no future rows give %s; assuming recent levels, average flags and no events", names)
    return SalesTable(
        series=history.series,
        starts=np.arange(count + 1) * horizon,
        day=np.tile(days, count),
        sales=np.full(count * horizon, np.nan),
        numbers={name: values for name, values in cells.items() if values.dtype != object},
        texts={name: values for name, values in cells.items() if values.dtype == object},
        frequency=history.frequency,
    )


def _assumed(history: SalesTable, column: Column, recent: int) -> Array:
    """By series: an attribute's label, a price's recent median, or a blank, which reads as the usual."""
    count = len(history.series)
    if column.kind == "text":
        labels = series_labels(history, column.name)
        return column.blanks(count) if labels is None else labels
    numbers = history.column(column.name, "number")
    if np.mean(numbers == 0) >= _OFTEN_ZERO:
        return column.blanks(count)
    rows = history.starts[1:, None] - 1 - np.arange(recent)
    valid = (rows >= history.starts[:-1, None]) & np.isfinite(numbers[rows.clip(0)])
    return np.where(valid.any(axis=1), masked_median(numbers[rows.clip(0)], valid)[:, 0], np.nan)


def with_scenarios(
    future: SalesTable, scenarios: Mapping[str, Changes], known_ahead: list[Column]
) -> dict[str, SalesTable]:
    """The rows as they are, named `BASE`, and then under each scenario."""
    if len(scenarios) > MAX_SCENARIOS:
        raise InputError(f"{len(scenarios)} scenarios are over the limit of {MAX_SCENARIOS}")
    if BASE in scenarios:
        raise InputError(f"the scenario {BASE!r} is the unchanged future; choose another name")
    columns, tables = {key(column.name): column for column in known_ahead}, {BASE: future}
    for name, changes in scenarios.items():
        cells = {column.name: future.column(column.name, column.kind) for column in known_ahead}
        for given, change in changes.items():
            if (column := columns.get(key(given))) is None:
                known = ", ".join(each.name for each in known_ahead) or "none"
                raise InputError(
                    f"scenario {shown(name)} changes {shown(given)}; the model's known-ahead columns: {known}"
                )
            cells[column.name] = _changed(cells[column.name], column, change)
        numbers = {name: values for name, values in cells.items() if values.dtype != object}
        texts = {name: values for name, values in cells.items() if values.dtype == object}
        tables[name] = replace(future, numbers=numbers, texts=texts, written={}, label_numbers={})
    return tables


def _changed(cells: Array, column: Column, change: float | str) -> Array:
    if column.kind == "text":
        return np.full(len(cells), change if isinstance(change, str) else f"{change:g}", object)
    relative = re.fullmatch(r"([+-].+)%", change.strip()) if isinstance(change, str) else None
    try:
        number = float(relative[1] if relative else change)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(
            f"column {shown(column.name)} takes a number or a change such as -10%, not {shown(str(change))}"
        )
    if relative and len(cells) and np.isnan(cells).all():
        raise InputError(
            f"column {shown(column.name)} has no future values to change by {change}; give a number"
        )
    return cells * (1 + number / 100) if relative else np.full(len(cells), number)
