"""Level, seasonal effects and residuals as of each forecast origin, from a profile fitted no later."""

from functools import cached_property

import numpy as np

from fedkg.tasks.sales.common.calendar import Array, one_hot
from fedkg.tasks.sales.common.occurrence import occurrence
from fedkg.tasks.sales.common.panel import gather, masked_median
from fedkg.tasks.sales.common.seasonal_profile import COMPONENTS, Prior, SeasonalProfile
from fedkg.tasks.sales.common.series import FeatureSchema, Series

# A fit costs far more than a window, so where there are many origins, neighbours share one.
_TARGET_FITS, _MAX_ORIGINS_PER_FIT = 12, 8
_OTHER_HALF_LIVES = np.array([1 / 28, 1 / 8, 1 / 4, 1, 2, 5, 50])  # Tuned; multiples of `TimeGrid.month`.
_TINY = 1e-30


def without_spikes(values: Array, valid: Array) -> Array:
    """A Hampel filter on the logs, along the last axis. One bulk order would otherwise lift a mean for weeks.

    A lone spike becomes the median. A run of them may be a new level, and is only capped. Up to twice the
    median is never a spike.
    """
    logs, valid = np.log(values + _TINY), valid & (values > 0)
    median = masked_median(logs, valid)
    bound = median + np.maximum(5 * masked_median(np.abs(logs - median), valid), np.log(2))
    spike = valid & (logs > bound)
    padded = np.pad(spike, [(0, 0)] * (spike.ndim - 1) + [(1, 1)])
    in_run = padded[..., :-2] | padded[..., 2:]
    return np.where(spike, np.exp(np.where(in_run, bound, median).clip(max=99)), values)


class AsOfFeatures:
    """Results are [series, origins, ...]. Periods are indices into the panel, shaped [origins, ...]."""

    def __init__(
        self, series: Series, schema: FeatureSchema, prior: Prior, origins: Array, leads: int
    ) -> None:
        """`origins` ascend. Lead 0 is the origin itself."""
        self.series, self.schema, self.origins = series, schema, origins[:, None]
        self.targets = (self.origins + np.arange(leads)).clip(max=series.sales.shape[1] - 1)
        profile = SeasonalProfile(series, schema, prior)
        origins_per_fit = min(-(-len(origins) // _TARGET_FITS), _MAX_ORIGINS_PER_FIT)
        self._fit = np.arange(len(origins))[:, None] // origins_per_fit
        coefficients, residuals = profile.fit(origins[::origins_per_fit])
        count, fits, regressors = coefficients.shape
        by_component = one_hot(profile.design.component, len(COMPONENTS)).T * coefficients[:, :, None]
        flat = by_component.reshape(count, -1, regressors) @ profile.design.columns.mT
        self._components = flat.reshape(count, fits, len(COMPONENTS), -1).clip(-15, 15).mT
        self._effect = self._components.sum(axis=-1)
        self._residuals = residuals.clip(-1, 1).astype(np.float32)
        self.sold = profile.sold
        self._sales = np.where(self.sold, series.sales, 1)
        self.periods_sold: Array = (np.cumsum(self.sold, axis=1) - self.sold)[:, origins]
        self._estimate_levels()
        self.probability = occurrence(series, schema, self.sold, origins, self.targets)
        self.effects = self._components[:, self._fit, self.targets] - self._recent[:, :, None]
        """Each component's effect on log sales, less its recent mean. [series, origins, leads, components]"""
        self.baseline = (self.probability * np.exp(self.effects.sum(axis=-1).clip(-3, 3))).astype(np.float32)
        """The hurdle model's forecast, in units of `scale`. [series, origins, leads]"""

    def _estimate_levels(self) -> None:
        """Exponentially weighted means of seasonally adjusted sales, over the periods with sales only."""
        grid, count = self.schema.grid, self.periods_sold[..., None]
        lag, own = np.arange(grid.year), np.arange(len(count))[:, None, None]
        valid = count > lag
        periods = gather(np.argsort(~self.sold, axis=1, kind="stable"), (count - lag - 1).clip(0))
        weights = 0.5 ** (lag[:, None] / np.r_[grid.half_life, grid.month * _OTHER_HALF_LIVES])
        adjusted = self._sales[own, periods] / np.exp(self._effect[own, self._fit, periods]) * valid
        if self.schema.version > 1:
            recent = 2 * grid.month
            adjusted[..., :recent] = without_spikes(adjusted[..., :recent], valid[..., :recent])
        levels = adjusted @ weights / (valid @ weights + _TINY)
        self._level = levels[..., :1]
        self.level_ratios = np.log((levels[..., 1:] + _TINY) / (self._level + _TINY)).clip(-1, 1)
        valid, periods = valid[..., : grid.month, None], periods[..., : grid.month]
        self._recent = (self._components[own, self._fit, periods] * valid).sum(2) / valid.sum(2).clip(1)
        self.scale = self._level[..., 0] * np.exp(self._recent.sum(axis=-1))
        """The series' typical sales at the origin, or 0 if it has sold nothing yet."""

    def effect_within_year(self) -> Array:
        """The effect on log sales of all but the time of year. [series, origins, periods]

        For periods of a week or more, the time of the month is part of the time of year.
        """
        parts = [name == "columns" or (name != "year" and self.schema.grid.week > 1) for name in COMPONENTS]
        return np.asarray((self._components @ np.array(parts, np.float32))[:, self._fit[:, 0]])

    def log_residuals(self, periods: Array) -> Array:
        """Log sales less the log level and the seasonal effect, or 0 without sales."""
        logs = np.log(self._sales[:, periods]) - np.log(self._level + _TINY)
        return np.asarray((logs - self._effect[:, self._fit, periods]).clip(-1, 1) * self.sold[:, periods])

    @cached_property
    def weekday_residuals(self) -> Array:
        """The profile's mean residual on the same weekday of the last 12 weeks. [series, origins, leads]"""
        week = self.schema.grid.week
        last_week = self.origins - week + np.arange(week)
        means = self._mean_residual(last_week[..., None] - week * np.arange(12))
        return np.take_along_axis(means, ((self.targets - self.origins) % week)[None], axis=-1)

    @cached_property
    def yearly_residuals(self) -> Array:
        """The profile's mean residual on that date in earlier years. [series, origins, leads, rules]"""
        return self._mean_residual(self.series.calendar.yearly_lags[self.targets])

    def _mean_residual(self, periods: Array) -> Array:
        """Exponentially weighted over the last axis, latest first, and shrunk to zero if few are usable."""
        shape = (-1,) + (1,) * (periods.ndim - 1)
        earlier = (periods >= 0) & (periods < self.origins.reshape(shape))
        periods = periods * earlier
        usable = (earlier & self.sold[:, periods]).astype(np.float32)
        weights = (0.8 ** np.arange(periods.shape[-1])).astype(np.float32)
        residuals = self._residuals[:, self._fit.reshape(shape), periods]
        return np.asarray((residuals * usable) @ weights / (usable @ weights + 0.5))
