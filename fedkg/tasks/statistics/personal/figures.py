"""A table's figures without noise: exact, and as the job bounds them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.task.base import Experiment
from fedkg.task.model import Fit
from fedkg.tasks.statistics.common.contribution import Bounding
from fedkg.tasks.statistics.common.estimates import Estimates, Figures, interval_of, without_noise
from fedkg.tasks.statistics.common.groups import bin_of
from fedkg.tasks.statistics.common.intervals import Floats
from fedkg.tasks.statistics.common.layout import row_names
from fedkg.tasks.statistics.config import Query, StatisticsSettings
from fedkg.tasks.statistics.data.view import Grouped
from fedkg.tasks.statistics.personal.model import StatisticsModel


def exact(query: Query, number: int, grouped: Grouped) -> Floats:
    """With no bound on a unit, and with values as they are, even outside the declared range."""
    group, value = map(grouped.rows.__getitem__, row_names(number))
    group, value, unit = (each[group >= 0] for each in (group.astype(np.int64), value, grouped.unit))
    rows = np.bincount(group, minlength=query.groups)
    figures: NDArray[Any]
    match query.measure:
        case "rows":
            figures = rows
        case "users":
            pairs = np.unique(unit.astype(np.int64) * query.groups + group)
            figures = np.bincount(pairs % query.groups, minlength=query.groups)
        case "sum":
            figures = np.bincount(group, value, query.groups)
        case "mean":
            figures = np.bincount(group, value, query.groups) / np.where(rows, rows, np.nan)
        case "histogram":
            cell = group * query.width + bin_of(value, np.array(query.edges))
            figures = np.bincount(cell, minlength=query.groups * query.width)
        case "quantiles":
            parts = np.split(value[np.argsort(group)], rows.cumsum()[:-1])
            blank = np.full(len(query.quantiles), np.nan)
            figures = np.concatenate([np.quantile(p, query.quantiles) if len(p) else blank for p in parts])
    return figures.astype(np.float64)


def bounded(query: Query, number: int, grouped: Grouped) -> tuple[Floats, float]:
    """The figures that these rows would give with no noise, and the share of units that are scaled down."""
    group, value = map(grouped.rows.__getitem__, row_names(number))
    cells, totals, scaled = Bounding.of(query).contributions(
        grouped.unit.astype(np.int64), group, value, len(grouped.ids)
    )
    summed = np.bincount(cells, totals, query.groups * query.width).astype(np.float64)
    return interval_of(query, summed, 0).estimate, int(scaled.sum()) / max(len(grouped.ids), 1)


def exact_estimates(settings: StatisticsSettings, silos: Sequence[Grouped]) -> Estimates:
    """For the baselines without privacy."""
    pooled = Grouped.concatenate(list(silos))
    figures = [
        Figures(query=query, interval=without_noise(exact(query, number, pooled)), scaled_down=0.0)
        for number, query in enumerate(settings.queries)
    ]
    return Estimates(figures, len(silos))


def fit(grouped: Grouped, shared: Estimates) -> Fit:
    """The consortium's figures, with the silo's own beside them."""
    figures, scores = [], {}
    for number, each in enumerate(shared.figures):
        own_bounded, scaled = bounded(each.query, number, grouped)
        figures.append(replace(each, own=exact(each.query, number, grouped), own_bounded=own_bounded))
        scores[each.query.name] = 1 - scaled
    model = StatisticsModel(replace(shared, figures=figures))
    return Fit(model=model, metric="Share of users counted in full", scores=scores)


def pooled(experiment: Experiment) -> dict[str, Fit]:
    settings = experiment.context.settings
    silos = {name: table.grouped(settings) for name, table in experiment.tables.items()}
    shared = exact_estimates(settings, list(silos.values()))
    return {name: fit(grouped, shared) for name, grouped in silos.items()}
