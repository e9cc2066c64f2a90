"""Forward selection of the known-ahead columns, on backtests of the baseline.

Each series fits its own effects, so a weak or drifting column adds noise, or takes over the season.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.series import Column
from fedkg.tasks.sales.personal.features import Features
from fedkg.tasks.sales.personal.panels import PanelLoader
from fedkg.tasks.sales.personal.splits import ValidationSplit
from fedkg.tasks.sales.personal.student_schema import with_closures

# Tuned.
_MAX_SERIES, _MAX_PERIODS, _ORIGINS = 300, 12_000, 12
_MIN_GAIN = 0.005
"""The share of the error that a column which changes in most periods must save."""


def _backtests(split: ValidationSplit, loader: PanelLoader, seed: int) -> list[tuple[Panel, Array]]:
    """A sample of the series, with origins spread over the later two thirds of each."""
    origins, periods = {}, 0
    for index in np.random.default_rng(seed).permutation(list(split.origins))[:_MAX_SERIES].tolist():
        start, end = loader.span(index)
        origins[index] = np.unique(np.linspace(start + (end - start + 2) // 3, end - 1, _ORIGINS).astype(int))
        if (periods := periods + end - start) > _MAX_PERIODS:
            break
    return [(panel, starts) for _, panel, starts in replace(split, origins=origins).panels(loader)]


def _share_changing(column: Column, panels: Sequence[Panel]) -> float:
    """The share of rows that differ from their series' commonest cell, or about so."""
    differing = rows = 0
    for panel in panels:
        for cells, has_row in zip(panel.cells[column.name], panel.has_row, strict=True):
            counts = np.unique(cells[has_row], return_counts=True)[1]
            differing, rows = differing + counts.sum() - counts.max(), rows + counts.sum()
    return float(differing / max(rows, 1))


def select_columns(features: Features, split: ValidationSplit, seed: int) -> Features:
    """Move the columns that do not help from the schema to the spare ones, and find the closures."""
    loader, schema = PanelLoader(split.table, features.columns), features.schema
    backtests = _backtests(split, loader, seed)
    panels = [panel for panel, _ in backtests]

    def having(names: set[str]) -> Features:
        columns = (column for column in schema.columns if column.name in names or not column.ahead)
        return replace(features, schema=with_closures(schema.with_columns(columns), panels))

    def error(names: set[str]) -> float:
        candidate, total = having(names), 0.0
        for panel, origins in backtests:
            asof = candidate.asof(panel, origins, schema.horizon)
            total += np.nansum(np.abs(asof.baseline * asof.scale[..., None] - panel.sales[:, asof.targets]))
        return total

    ahead = {column.name: column for column in schema.columns if column.ahead}
    changing = {name: _share_changing(column, panels) for name, column in ahead.items()}
    # A column that has never changed cannot be judged, and the consortium may know its effect.
    unseen = {
        name
        for name in ahead
        if not changing[name]
        and (ahead[name].kind == "number" or not any(any(p.labels(name)) for p in panels))
    }
    candidates, kept = [name for name in ahead if changing[name]], set(unseen)
    best = error(kept) if candidates else 0.0
    alone = {name: error(kept | {name}) for name in candidates}
    for name in sorted(candidates, key=alone.__getitem__):
        tried = alone[name] if kept == unseen else error(kept | {name})
        # A rare event can save only a little, and can do little harm.
        if tried <= best * (1 - _MIN_GAIN * min(2 * changing[name], 1) ** 2):
            best, kept = tried, kept | {name}
    return replace(having(kept), spare=tuple(ahead[name] for name in candidates if name not in kept))
