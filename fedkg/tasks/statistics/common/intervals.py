"""Estimates and 95% intervals from totals that each carry independent Gaussian noise of a known deviation.

A mean and a quantile are each the point at which a linear function of the totals is zero. At the true point
that function is pure noise, whatever the group's size, so the points at which it is within 1.96 deviations
of zero cover the truth 95% of the time (Fieller's theorem). The interval is their hull.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

Z = 1.959963984540054
"""The normal distribution's 97.5th percentile."""


class Interval(NamedTuple):
    estimate: Floats
    """NaN where a group cannot be told from an empty one."""
    low: Floats
    high: Floats


def total(totals: Floats, deviation: float) -> Interval:
    """Not cut off at zero, so that sums of estimates stay unbiased."""
    return Interval(totals, totals - Z * deviation, totals + Z * deviation)


def mean(weights: Floats, deviation: float, low: float, high: float) -> Interval:
    """`weights` is [groups, 2]: each row's weight, shared between `low` and `high` by nearness."""
    upper, rows, limit = weights[:, 1], weights.sum(1), (Z * deviation) ** 2
    with np.errstate(all="ignore"):
        estimate = np.where(rows > Z * deviation * np.sqrt(2), (upper / rows).clip(0, 1), np.nan)
    # upper - t x rows has the variance (1 - t)² + t².
    first, last = _solutions(rows**2 - 2 * limit, 2 * limit - 2 * upper * rows, upper**2 - limit)
    return Interval(*(low + (high - low) * each for each in _hull(estimate, first, last, 0, 1)))


def quantile(counts: Floats, deviation: float, edges: Floats, level: float) -> Interval:
    """`counts` is a histogram, [groups, bins]. Rows count as spread evenly within their bin."""
    bins, widths, limit = counts.shape[1], np.diff(edges), (Z * deviation) ** 2
    rows = counts.sum(1)
    # At the part t of a bin, the rows below less their due share are `excess + t x counts`.
    excess = counts.cumsum(1) - counts - level * rows[:, None]
    with np.errstate(all="ignore"):
        crossing = (-excess / counts).clip(0, 1)
    below = np.select([counts > 0, counts < 0], [crossing, 1 - crossing], excess < 0)
    # Noise can make the excess cross zero more than once. Its monotone rearrangement crosses once.
    estimate = np.where(rows > Z * deviation * np.sqrt(bins), edges[0] + below @ widths, np.nan)
    # The variance is that of the other bins, plus (t - level)².
    others = np.arange(bins) * (1 - level) ** 2 + np.arange(bins)[::-1] * level**2
    first, last = (
        edges[:-1] + widths * each
        for each in _solutions(
            counts**2 - limit, 2 * (excess * counts + limit * level), excess**2 - limit * (others + level**2)
        )
    )
    return _hull(estimate, np.fmin.reduce(first, 1), np.fmax.reduce(last, 1), edges[0], edges[-1])


def _solutions(a: Floats, b: Floats, c: Floats) -> tuple[Floats, Floats]:
    """The least and greatest t in [0, 1] with a t² + b t + c <= 0, or NaN if there is none."""
    with np.errstate(all="ignore"):
        half = -(b + np.copysign(np.sqrt(b * b - 4 * a * c), b)) / 2
        roots = np.array([half / a, c / half])
    roots[~((roots >= 0) & (roots <= 1))] = np.nan
    found = np.array([*roots, np.where(c <= 0, 0, np.nan), np.where(a + b + c <= 0, 1, np.nan)])
    return np.fmin.reduce(found), np.fmax.reduce(found)


def _hull(estimate: Floats, first: Floats, last: Floats, low: ArrayLike, high: ArrayLike) -> Interval:
    """It holds the estimate. Where nothing is known, it is the whole declared range."""
    first, last = np.fmin(first, estimate), np.fmax(last, estimate)
    return Interval(estimate, np.where(np.isnan(first), low, first), np.where(np.isnan(last), high, last))
