"""The probability that a period has any sales: the first part of a hurdle model.

A decision stump splits the past year by the weekday or by one known-ahead channel. That finds a column such
as `open`, closed Sundays, and the rate of an intermittent series.
"""

import numpy as np

from fedkg.tasks.sales.common.calendar import Array, TimeGrid, one_hot
from fedkg.tasks.sales.common.panel import gather
from fedkg.tasks.sales.common.series import FeatureSchema, Series

_NEVER = np.iinfo(np.int64).max


def occurrence(series: Series, schema: FeatureSchema, sold: Array, origins: Array, targets: Array) -> Array:
    """[series, origins, leads]. `sold` marks the periods with sales."""
    observed, probability = np.isfinite(series.sales), np.ones((len(sold), *targets.shape))
    if (some := (observed & ~sold).any(axis=1)).any():
        own = Series(series.calendar, series.sales[some], series.known_ahead[some], series.past_only[some])
        probability[some] = _estimate(own, schema, sold[some], origins, targets)
    for channel, on in schema.closures:
        # A number's next channel marks blanks, and a blank is not a zero.
        ahead = series.known_ahead[:, targets, channel : channel + 2]
        probability[ahead[..., 0] > 0.5 if on else ~ahead.any(axis=-1)] = 0
    return np.where(probability < 1e-3, 0, probability)


def _estimate(series: Series, schema: FeatureSchema, sold: Array, origins: Array, targets: Array) -> Array:
    grid, age = schema.grid, origins[:, None] - np.arange(sold.shape[1])
    counted = np.isfinite(series.sales)[:, None] & (age > 0)
    if schema.version > 1:
        counted &= outage_known_from(series.sales, sold, grid)[:, None] > origins[:, None]
    rates = _stump_rates(series, sold, counted & (age <= grid.year + grid.week))
    expected, recent = rates * counted, age <= grid.month
    # Actual over expected recent occurrences, since a series may be dying out or picking up.
    trend = ((sold[:, None] & counted & recent).sum(axis=-1) + 2) / ((expected * recent).sum(axis=-1) + 2)
    if schema.version > 1:
        # The more sales it has missed since its last, the likelier that it is delisted.
        latest = _latest(sold)[:, (origins - 1).clip(0), None]
        missed = (expected * (np.arange(sold.shape[1]) > latest)).sum(axis=-1)
        trend = trend / (1 + (missed / grid.month) ** 2)
    return np.asarray(np.minimum(np.take_along_axis(rates, targets[None], axis=-1) * trend[..., None], 1))


def _latest(marked: Array) -> Array:
    """The last marked period up to each one, or -1."""
    return np.maximum.accumulate(np.where(marked, np.arange(marked.shape[1]), -1), axis=1)


def outage_known_from(sales: Array, sold: Array, grid: TimeGrid) -> Array:
    """For each period, the first origin that can tell that the product was not on sale. [series, periods]

    An outage is a long run without sales that is followed by steady ones, and preceded by steady ones or by
    none: a stock-out, or the time before a launch. It says nothing of demand.
    """
    length, (shortest, steady, needed) = sold.shape[1], (7, 6, 4) if grid.week > 1 else (3, 2, 2)
    before, after = _latest(sold), length - 1 - _latest(sold[:, ::-1])[:, ::-1]

    def total(marked: Array, start: Array, end: Array) -> Array:
        sums = np.pad(np.cumsum(marked, axis=1), ((0, 0), (1, 0)))
        return np.asarray(gather(sums, end.clip(0, length)) - gather(sums, start.clip(0, length)))

    is_outage = (
        (total(np.isfinite(sales), before + 1, after) >= shortest)
        & (total(sold, after, after + steady) >= needed)
        & ((before < 0) | (total(sold, before + 1 - steady, before + 1) >= needed))
    )
    return np.where(is_outage, after + steady, _NEVER)


def _stump_rates(series: Series, sold: Array, counted: Array) -> Array:
    """The smoothed rate of each period's leaf, in each origin's stump. [series, origins, periods]"""
    calendar, on = series.calendar, series.known_ahead > 0.5
    weekday = np.broadcast_to(calendar.weekday, sold.shape)
    leaf = np.concatenate([on, weekday[..., None]], axis=-1, dtype=np.int8)
    sides = np.stack([~on, on], axis=-1).reshape(*sold.shape, -1)
    member = np.concatenate([sides, one_hot(weekday, calendar.grid.week)], axis=-1)
    first, in_year = 2 * np.arange(leaf.shape[-1]), counted.astype(np.float32)
    counts, hits = in_year @ member, (in_year * sold[:, None]) @ member
    total = in_year.sum(axis=-1, keepdims=True)
    rate = ((in_year * sold[:, None]).sum(axis=-1, keepdims=True) + 1e-3) / (total + 1e-3)
    variance = rate * (1 - rate) + 1e-6
    impurity = np.add.reduceat(hits * (counts - hits) / counts.clip(1), first, axis=-1)
    # A column wins a tie with the weekday, since it also covers holidays.
    best = (impurity + 1e-3 * np.arange(len(first))).argmin(axis=-1)
    unexplained = np.take_along_axis(impurity, best[..., None], axis=-1) / (total * variance + 1e-6)
    # Pseudo-counts at the overall rate: none for a pure split, up to about two of the rarer outcome.
    pseudo_count = 2 * unexplained**2 / variance + 1e-6
    smoothed = (hits + pseudo_count * rate) / (counts + pseudo_count)
    return np.take_along_axis(smoothed, first[best][..., None] + gather(leaf.mT, best), axis=-1)
