"""Level, seasonal effects and residuals as of each forecast origin, from a profile fitted no later."""

import numpy as np

from fedkg.tasks.sales.common.calendar import Array, one_hot
from fedkg.tasks.sales.common.seasonal_profile import COMPONENTS, Prior, SeasonalProfile
from fedkg.tasks.sales.common.series import FeatureSchema, Series

# A fit costs far more than a window, so where there are many origins, neighbours share one.
_TARGET_FITS, _MAX_ORIGINS_PER_FIT = 12, 8
_OTHER_HALF_LIVES = np.array([1 / 28, 1 / 8, 1 / 4, 1, 2, 5, 50])  # Tuned; multiples of `TimeGrid.month`.
_TINY = 1e-30


class AsOfFeatures:
    """Arguments and results have the origin on axis 0. Periods are given as indices into the series."""

    def __init__(self, series: Series, schema: FeatureSchema, prior: Prior, origins: Array) -> None:
        self._calendar, self._origins = series.calendar, origins[:, None]
        profile = SeasonalProfile(series, schema, prior)
        origins_per_fit = min(-(-len(origins) // _TARGET_FITS), _MAX_ORIGINS_PER_FIT)
        self._fit = np.arange(len(origins))[:, None] // origins_per_fit
        coefficients, residuals = profile.fit(origins[::origins_per_fit])
        by_component = one_hot(profile.design.component, len(COMPONENTS)).T * coefficients[:, None]
        flat = by_component.reshape(-1, coefficients.shape[1]) @ profile.design.columns.T
        self._components = flat.reshape(len(coefficients), len(COMPONENTS), -1).clip(-15, 15)
        self._effect = self._components.sum(axis=1)
        self._residuals = np.zeros(self._effect.shape, np.float32)
        self._residuals[:, profile.sold] = residuals.clip(-1, 1)
        self.sold = np.zeros(len(series.sales), bool)
        self.sold[profile.sold] = True
        self._sales = np.where(self.sold, series.sales, 1)
        self.periods_sold = np.searchsorted(profile.sold, origins)
        self._estimate_levels(np.r_[0, profile.sold])

    def _estimate_levels(self, sold: Array) -> None:
        """Exponentially weighted means of seasonally adjusted sales, over the periods with sales only."""
        grid, count = self._calendar.grid, self.periods_sold[:, None]
        lag = np.arange(grid.year)
        valid, periods = count > lag, sold[(count - lag).clip(0)]
        weights = 0.5 ** (lag[:, None] / np.r_[grid.half_life, grid.month * _OTHER_HALF_LIVES])
        adjusted = self._sales[periods] / np.exp(self._effect[self._fit, periods]) * valid
        levels = adjusted @ weights / (valid @ weights + _TINY)
        self._level = levels[:, :1]
        self.level_ratios = np.log((levels[:, 1:] + _TINY) / (self._level + _TINY)).clip(-1, 1)
        valid, periods = valid[:, : grid.month, None], periods[:, : grid.month]
        self._recent = (self._components[self._fit, :, periods] * valid).sum(1) / valid.sum(1).clip(1)
        self.scale = self._level[:, 0] * np.exp(self._recent.sum(axis=1))

    def seasonal_effects(self, targets: Array) -> Array:
        """Each component's effect on log sales, less its recent mean. [origins, leads, components]"""
        return np.asarray(self._components[self._fit, :, targets] - self._recent[:, None])

    def log_residuals(self, periods: Array) -> Array:
        """Log sales less the log level and the seasonal effect, or 0 without sales."""
        logs = np.log(self._sales[periods]) - np.log(self._level + _TINY) - self._effect[self._fit, periods]
        return np.asarray(logs.clip(-1, 1) * self.sold[periods])

    def weekday_residuals(self, targets: Array) -> Array:
        """The profile's mean residual on the same weekday of the last 12 weeks. [origins, leads]"""
        week = self._calendar.grid.week
        last_week = self._origins - week + np.arange(week)
        means = self._mean_residual(last_week[..., None] - week * np.arange(12))
        return np.take_along_axis(means, (targets - self._origins) % week, axis=1)

    def yearly_residuals(self, targets: Array) -> Array:
        """The profile's mean residual on the matching date in earlier years. [origins, leads, rules]"""
        return self._mean_residual(self._calendar.yearly_lags[targets])

    def _mean_residual(self, periods: Array) -> Array:
        """Exponentially weighted over the last axis, latest first, and shrunk to zero if few are usable."""
        shape = (-1,) + (1,) * (periods.ndim - 1)
        usable = (periods >= 0) & (periods < self._origins.reshape(shape))
        periods = periods * usable
        usable &= self.sold[periods]
        weights = 0.8 ** np.arange(periods.shape[-1])
        residuals = self._residuals[self._fit.reshape(shape), periods]
        return np.asarray((residuals * usable) @ weights / (usable @ weights + 0.5))
