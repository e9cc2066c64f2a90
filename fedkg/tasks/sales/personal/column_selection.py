"""Forward selection of the known-ahead columns, on backtests of the members that need no training.

Each series fits its own effects, so a weak or drifting column adds noise, or takes over the season.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.series import Column
from fedkg.tasks.sales.data.attributes import series_labels
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.features import Features
from fedkg.tasks.sales.personal.panels import PanelLoader
from fedkg.tasks.sales.personal.splits import ValidationSplit
from fedkg.tasks.sales.personal.student_schema import with_closures

# Tuned.
_MAX_SERIES, _MAX_PERIODS, _ORIGINS = 200, 8000, 8
_MIN_GAIN = 0.005
"""The share of the error that a column must save. A rare event needs less, as it can do little harm."""
_GAIN_IF_COMMON = 0.03
"""A number that all series share, such as the fuel price, is one piece of evidence, and may fit by chance."""


def _backtests(split: ValidationSplit, loader: PanelLoader, seed: int) -> list[tuple[Panel, Array]]:
    """A sample of the series. Origins begin after a third of each, or after its first year if it has more."""
    spans, year = {index: loader.span(index) for index in split.origins}, loader.grid.year
    alike = Counter(spans.values())
    # Series with the commonest dates come first: they have the most history, and share their panels.
    order = sorted(
        np.random.default_rng(seed).permutation(list(spans)).tolist(), key=lambda i: -alike[spans[i]]
    )
    origins, periods = {}, 0
    for index in order[:_MAX_SERIES]:
        start, end = spans[index]
        skipped = max((end - start + 2) // 3, year if end - start > 1.2 * year else 0)
        origins[index] = np.unique(np.linspace(start + skipped, end, _ORIGINS, endpoint=False).astype(int))
        if (periods := periods + end - start) > _MAX_PERIODS:
            break
    return [(panel, starts) for _, panel, starts in replace(split, origins=origins).panels(loader)]


def _untested(split: ValidationSplit, panel: Panel) -> Panel:
    kept = ~split.is_tested(panel.calendar.periods)
    return replace(panel, sales=np.where(kept, panel.sales, np.nan))


def _needed_gain(column: Column, panels: Sequence[Panel]) -> float | None:
    """None for a column that changes within no series."""
    unusual, rows, is_event = 0, 0, True
    for panel in panels:
        for cells, observed in zip(panel.cells[column.name], np.isfinite(panel.sales), strict=True):
            counts = np.unique(cells[observed], return_counts=True)[1]
            unusual, rows = unusual + counts.sum() - counts.max(initial=0), rows + counts.sum()
            is_event &= column.kind == "text" or len(counts) <= 3
    if not unusual:
        return None
    if is_event:
        return float(_MIN_GAIN * min(2 * unusual / rows, 1) ** 2)
    largest = max(panels, key=lambda panel: panel.sales.size)
    return _MIN_GAIN + _GAIN_IF_COMMON * _common_share(largest.cells[column.name])


def _common_share(numbers: Array) -> float:
    """How much of the series' movement they have in common, from 0 to 1."""
    known = np.isfinite(numbers)
    numbers = np.where(known, numbers, 0)
    numbers = numbers / (np.abs(numbers).max(axis=1, keepdims=True) + 1e-300)
    moves = (numbers - numbers.sum(axis=1, keepdims=True) / known.sum(axis=1, keepdims=True).clip(1)) * known
    norms = np.linalg.norm(moves, axis=1)
    moving = moves[norms > 1e-9] / norms[norms > 1e-9, None]
    return float(np.square(moving.mean(axis=0)).sum()) if len(moving) else 1.0


def _errors(features: Features, panel: Panel, origins: Array) -> Array:
    """Of the baseline, and of the yearly shapes mixed with some of it."""
    asof = features.asof(panel, origins, features.schema.horizon)
    forecasts = [asof.baseline]
    if features.schema.grid.week == 1:
        shapes = features.shapes(panel, asof, np.zeros(panel.sales.shape, bool))
        forecasts.append(0.55 * shapes.own + 0.35 * shapes.group + 0.1 * asof.baseline)
    errors = np.abs(np.stack(forecasts) * asof.scale[..., None] - panel.sales[:, asof.targets])
    return np.asarray(np.nansum(errors, axis=(1, 2, 3)))


def select_columns(features: Features, split: ValidationSplit, seed: int) -> Features:
    """Move the columns that do not help from the schema to the spare ones, and find the closures."""
    loader, schema = PanelLoader(split.table, features.columns), features.schema
    backtests = _backtests(split, loader, seed)
    panels = [panel for panel, _ in backtests]
    backtests = [(_untested(split, panel), origins) for panel, origins in backtests]

    def having(names: set[str]) -> Features:
        columns = (column for column in schema.columns if column.name in names or not column.ahead)
        return replace(features, schema=with_closures(schema.with_columns(columns), panels))

    def error(names: set[str]) -> float:
        candidate = having(names)
        return float(np.sum([_errors(candidate, *each) for each in backtests], axis=0).min())

    ahead = {column.name: column for column in schema.columns if column.ahead}
    scored = [panel for panel, _ in backtests]
    needed = {name: gain for name in ahead if (gain := _needed_gain(ahead[name], scored)) is not None}
    # A column that has not changed yet cannot be judged, and the consortium may know its effect.
    given = {name for name in ahead.keys() - needed.keys() if not _is_attribute(ahead[name], split.table)}
    # One that means "closed" may say little that the weekday does not, until the day that it does.
    given |= {name for name in needed if having({name}).schema.closures}
    needed = {name: gain for name, gain in needed.items() if name not in given}
    best, kept = error(given) if needed else 0.0, given
    alone = {name: error(given | {name}) for name in needed}
    hopeless = best * (1 + _MIN_GAIN)
    for name in sorted((name for name in needed if alone[name] <= hopeless), key=alone.__getitem__):
        tried = alone[name] if kept == given else error(kept | {name})
        if tried <= best * (1 - needed[name]):
            best, kept = tried, kept | {name}
    return replace(having(kept), spare=tuple(ahead[name] for name in needed if name not in kept))


def _is_attribute(column: Column, table: SalesTable) -> bool:
    labels = series_labels(table, column.name) if column.kind == "text" else None
    return labels is not None and len(set(labels)) > 1
