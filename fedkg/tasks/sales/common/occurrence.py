"""The probability that a period has any sales: the first part of a hurdle model.

A decision stump splits the past year by the weekday or by one known-ahead channel. That finds a column such
as `open`, closed Sundays, and the rate of an intermittent series.
"""

import numpy as np

from fedkg.tasks.sales.common.calendar import Array, one_hot
from fedkg.tasks.sales.common.series import FeatureSchema, Series


def occurrence(series: Series, schema: FeatureSchema, sold: Array, origins: Array, targets: Array) -> Array:
    """[origins, leads]. `sold` marks the series' periods with sales."""
    observed, probability = np.isfinite(series.sales), np.ones(targets.shape)
    if not sold[observed].all():
        recent = origins[:, None] - 1 - np.arange(schema.grid.month)
        valid, recent = observed[recent.clip(0)] & (recent >= 0), recent.clip(0)
        rates = _stump_rates(series, sold, origins, np.c_[targets, recent])
        target_rates, recent_rates = np.hsplit(rates, [targets.shape[1]])
        # Actual over expected recent occurrences, since a series may be dying out or picking up.
        trend = ((sold[recent] * valid).sum(axis=1) + 2) / ((recent_rates * valid).sum(axis=1) + 2)
        probability = np.minimum(target_rates * trend[:, None], 1)
    ahead = series.known_ahead[targets]
    for channel, on in schema.closures:
        # A number's next channel marks blanks, and a blank is not a zero.
        probability[ahead[..., channel] > 0.5 if on else ~ahead[..., channel : channel + 2].any(axis=-1)] = 0
    return np.where(probability < 1e-3, 0, probability)


def _stump_rates(series: Series, sold: Array, origins: Array, periods: Array) -> Array:
    """Fit a stump at each origin, and give the smoothed rate of the leaf that each period falls in."""
    grid = series.calendar.grid
    leaf = np.c_[series.known_ahead > 0.5, series.calendar.weekday]
    member = np.c_[one_hot(leaf[:, :-1], 2).reshape(len(leaf), -1), one_hot(leaf[:, -1], grid.week)]
    first = 2 * np.arange(leaf.shape[1])
    age = origins[:, None] - np.arange(len(sold))
    in_year = ((age > 0) & (age <= grid.year + grid.week) & np.isfinite(series.sales)).astype(np.float32)
    counts, hits = in_year @ member, (in_year * sold) @ member
    total = in_year.sum(axis=1, keepdims=True)
    rate = (in_year @ sold[:, None] + 1e-3) / (total + 1e-3)
    variance = rate * (1 - rate) + 1e-6
    impurity = np.add.reduceat(hits * (counts - hits) / counts.clip(1), first, axis=1)
    # A column wins a tie with the weekday, since it also covers holidays.
    best = (impurity + 1e-3 * np.arange(len(first))).argmin(axis=1)[:, None]
    unexplained = np.take_along_axis(impurity, best, axis=1) / (total * variance + 1e-6)
    # Pseudo-counts at the overall rate: none for a pure split, up to about two of the rarer outcome.
    pseudo_count = 2 * unexplained**2 / variance + 1e-6
    smoothed = (hits + pseudo_count * rate) / (counts + pseudo_count)
    return np.take_along_axis(smoothed, first[best] + leaf[periods, best], axis=1)
