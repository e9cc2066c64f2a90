"""Calibrates a trial model's intervals on its backtests."""

from dataclasses import replace

import numpy as np

from fedkg.tables.arrays import number_texts
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.windows import Windows, select
from fedkg.tasks.sales.data.attributes import series_labels
from fedkg.tasks.sales.personal.forecaster import Forecaster
from fedkg.tasks.sales.personal.splits import ValidationSplit, target_periods
from fedkg.tasks.sales.personal.uncertainty import (
    PRIOR_SERIES,
    Correlations,
    Uncertainty,
    WidthFactors,
    interval_size,
)

_MAX_OPTIMISM = 1.5
_RARE_LEAD = 0.1  # Of the commonest lead's rows: a lead with fewer is too noisy to count in full.


def calibrated(
    forecaster: Forecaster, windows: Windows, split: ValidationSplit, *, is_young: bool
) -> Forecaster:
    # Errors are seasonal, so the last year counts, and its held-out part twice. They also shrink as a
    # history grows, so its first half does not.
    origins, cutoff = windows["origin"], split.cutoff
    first, last = origins.min(initial=cutoff), origins.max(initial=cutoff)
    since = min(max(last - forecaster.schema.grid.year, (first + last) // 2), cutoff)
    latest = select(windows, (origins >= since) & (windows["scale"] > 0))
    values, periods, sales = forecaster.distribution(latest), target_periods(latest), latest["sales"].clip(0)
    scores, unseen = _scores(sales - values[0], values[1:]), periods >= cutoff
    untrained = _scores(sales - latest["baseline"] * latest["scale"][:, None], values[1:])
    scores = np.where(unseen, scores, scores * _optimism(scores, untrained, unseen))
    if factors := WidthFactors.fit(scores, latest):
        scores = scores / factors.of(latest)
    if is_young:
        scores = scores * _typical_period(scores, periods, len(split.origins))
    late = latest["origin"] >= cutoff
    correlations = _correlations(scores[late], select(latest, late), split)
    # A forecast has each lead once, but backtests near the history's end have only the short ones.
    weights = np.isfinite(scores) * (1.0 + unseen)
    by_lead = weights.sum(axis=0)
    weights /= by_lead + _RARE_LEAD * by_lead.max() + 1e-9
    return replace(forecaster, uncertainty=Uncertainty.fit(scores, weights, correlations, factors))


def _scores(errors: Array, widths: Array) -> Array:
    """NaN where the interval has no width, as on a closed day: those say nothing of the others."""
    width = np.where(errors < 0, widths[0], widths[1])
    return np.asarray(errors / np.where(width > 0, width, np.nan))


def _optimism(scores: Array, untrained: Array, unseen: Array) -> float:
    """How far training has lowered the errors on its own rows. The untrained baseline's cancel the season."""
    known = np.isfinite(scores + untrained)
    parts = known & unseen, known & ~unseen
    if not all(part.any() for part in parts):
        return 1
    held_out, trained = (interval_size(scores[part]) / interval_size(untrained[part]) for part in parts)
    return float(np.clip(held_out / trained, 1, _MAX_OPTIMISM))


def _typical_period(scores: Array, periods: Array, series: int) -> float:
    """The median period's scores over those of all, or one Christmas in half a year would count double.

    With few series a period's own quantile is mostly noise, and this stays near 1.
    """
    known = np.isfinite(scores)
    if not known.any():
        return 1
    scores, periods = scores[known], periods[known]
    median = np.median([interval_size(scores[periods == each]) for each in np.unique(periods)])
    return float(min(median / interval_size(scores), 1) ** (series / (series + PRIOR_SERIES)))


def _correlations(scores: Array, windows: Windows, split: ValidationSplit) -> dict[str, Correlations]:
    """For totals over any series, and over those that share each attribute."""
    table, series = split.table, windows["series"]
    groupings = {"": np.zeros(len(table.series), int)}
    for name in table.texts:
        if (labels := series_labels(table, name)) is not None:
            groupings[name] = number_texts(labels)[1]
    return {
        name: Correlations.fit(scores, series, windows["origin"], groups[series])
        for name, groups in groupings.items()
    }
