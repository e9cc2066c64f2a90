"""Measures of a forecast. NaN in `actual` marks a period with no figure; a measure of nothing is NaN."""

import numpy as np

from fedkg.tasks.sales.common.calendar import Array


def _ratio(top: float, bottom: float) -> float:
    return float(top / bottom) if bottom else float("nan")


def mean(values: Array) -> float:
    return _ratio(np.nansum(values), np.isfinite(values).sum())


def wape(actual: Array, forecast: Array) -> float:
    return _ratio(np.nansum(np.abs(actual - forecast)), np.nansum(np.abs(actual)))


def mape(actual: Array, forecast: Array) -> float:
    """Over the periods with sales."""
    sold = actual > 0
    return mean(np.abs(forecast[sold] / actual[sold] - 1))


def coverage(actual: Array, lower: Array, upper: Array) -> float:
    return _ratio(((lower <= actual) & (actual <= upper)).sum(), np.isfinite(actual).sum())


def r_squared(actual: Array, forecast: Array) -> float:
    return 1 - _ratio(np.nansum((actual - forecast) ** 2), np.nansum((actual - mean(actual)) ** 2))


def rmsse(actual: Array, forecast: Array, history: Array) -> float:
    """The M5 competition's: the error over that of repeating yesterday, since the series' first sale."""
    steps = np.diff(history[np.argmax(history > 0) :]) if len(history) else history
    return float(np.sqrt(_ratio(mean((actual - forecast) ** 2), mean(steps**2))))


def peaks(actual: Array) -> Array:
    """The top 5% of periods."""
    there = np.isfinite(actual)
    return np.asarray(actual >= np.quantile(actual[there], 0.95)) if there.any() else there
