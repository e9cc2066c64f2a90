"""The chance that a period has any sales.

It finds a column such as `open`, closed Sundays, and the rate of an intermittent series, without being told
of any: the past year is split by whichever known-ahead channel, or the weekday, best tells sales from none.
"""

import numpy as np

from fedkg.tasks.sales.common.calendar import Array, one_hot
from fedkg.tasks.sales.common.series import Layout, Series


def chance_of_sales(series: Series, layout: Layout, sold: Array, origins: Array, targets: Array) -> Array:
    seen = np.isfinite(series.sales)
    chance = np.ones(targets.shape) if sold[seen].all() else _from_history(series, sold, origins, targets)
    ahead = series.ahead[targets]
    for channel, on in layout.closures:
        # A number's next channel marks blanks, and a blank is not a zero.
        chance[ahead[..., channel] > 0.5 if on else ~ahead[..., channel : channel + 2].any(axis=-1)] = 0
    return np.where(chance < 1e-3, 0, chance)


def _from_history(series: Series, sold: Array, origins: Array, targets: Array) -> Array:
    seen = np.isfinite(series.sales)
    recent = origins[:, None] - 1 - np.arange(series.clock.month)
    counted, recent = seen[recent.clip(0)] & (recent >= 0), recent.clip(0)
    expected = _split_rates(series, sold, origins, np.c_[targets, recent])
    coming, lately = np.hsplit(expected, [targets.shape[1]])
    # A series may be dying out or picking up.
    trend = ((sold[recent] * counted).sum(axis=1) + 2) / ((lately * counted).sum(axis=1) + 2)
    return np.asarray(np.minimum(coming * trend[:, None], 1))


def _split_rates(series: Series, sold: Array, origins: Array, at: Array) -> Array:
    """For each origin's best split, the past rate of sales in the group that each of `at` falls in."""
    clock = series.clock
    group = np.c_[series.ahead > 0.5, series.calendar.weekday]
    member = np.c_[one_hot(group[:, :-1], 2).reshape(len(group), -1), one_hot(group[:, -1], clock.week)]
    first = 2 * np.arange(group.shape[1])
    age = origins[:, None] - np.arange(len(sold))
    in_year = ((age > 0) & (age <= clock.year + clock.week) & np.isfinite(series.sales)).astype(np.float32)
    counts, hits = in_year @ member, (in_year * sold) @ member
    total = in_year.sum(axis=1, keepdims=True)
    rate = (in_year @ sold[:, None] + 1e-3) / (total + 1e-3)
    variance = rate * (1 - rate) + 1e-6
    errors = np.add.reduceat(hits * (counts - hits) / counts.clip(1), first, axis=1)
    # A column wins a tie with the weekday, since it also knows of holidays.
    best = (errors + 1e-3 * np.arange(len(first))).argmin(axis=1)[:, None]
    unexplained = np.take_along_axis(errors, best, axis=1) / (total * variance + 1e-6)
    # A clean split is believed at once. Any other must outweigh about two of the rarer outcome.
    doubt = 2 * unexplained**2 / variance + 1e-6
    return np.take_along_axis((hits + doubt * rate) / (counts + doubt), first[best] + group[at, best], axis=1)
