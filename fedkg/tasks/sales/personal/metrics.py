"""Forecast metrics. NaN in `actual` marks an unobserved period; with no observations a metric is NaN."""

import numpy as np

from fedkg.tasks.sales.common.calendar import Array


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else float("nan")


def mean(values: Array) -> float:
    return _ratio(np.nansum(values), np.isfinite(values).sum())


def wape(actual: Array, forecast: Array) -> float:
    return _ratio(np.nansum(np.abs(actual - forecast)), np.nansum(np.abs(actual)))


def bias(actual: Array, forecast: Array) -> float:
    return _ratio(np.nansum(forecast - actual), np.nansum(np.abs(actual)))


def mape(actual: Array, forecast: Array) -> float:
    """Over the periods with sales."""
    sold = actual > 0
    return mean(np.abs(forecast[sold] / actual[sold] - 1))


def coverage(actual: Array, lower: Array, upper: Array) -> float:
    return _ratio(((lower <= actual) & (actual <= upper)).sum(), np.isfinite(actual).sum())


def r_squared(actual: Array, forecast: Array) -> float:
    return 1 - _ratio(np.nansum((actual - forecast) ** 2), np.nansum((actual - mean(actual)) ** 2))


def rmsse(actual: Array, forecast: Array, history: Array) -> float:
    """As in the M5 competition: RMSE over that of the one-step naive forecast since the first sale."""
    steps = np.diff(history[np.argmax(history > 0) :]) if len(history) else history
    return float(np.sqrt(_ratio(mean((actual - forecast) ** 2), mean(steps**2))))


def peaks(actual: Array) -> Array:
    """Marks the top 5% of periods."""
    observed = np.isfinite(actual)
    return np.asarray(actual >= np.quantile(actual[observed], 0.95)) if observed.any() else observed
