"""A series as each of some origins sees it, through the latest profile fitted no later than that origin."""

import numpy as np

from fedkg.tasks.sales.common.calendar import Array, one_hot
from fedkg.tasks.sales.common.seasonal_profile import PARTS, Prior, Profile
from fedkg.tasks.sales.common.series import Layout, Series

# A fit costs far more than a window, so beyond so many origins, neighbours share one.
_FITS, _MAX_SHARING = 12, 8
_OTHER_HALF_LIVES = np.array([1 / 28, 1 / 8, 1 / 4, 1, 2, 5, 50])
"""In `Clock.month`s. The network may correct the level towards any of these."""
_TINY = 1e-30


class Hindsight:
    """Arrays that go in and out have the origin on axis 0. `at` and `targets` are indices into the series."""

    def __init__(self, series: Series, layout: Layout, prior: Prior, origins: Array) -> None:
        self._series, self._origins = series, origins[:, None]
        profile = Profile(series, layout, prior)
        sharing = min(-(-len(origins) // _FITS), _MAX_SHARING)
        self._fit = np.arange(len(origins))[:, None] // sharing
        effects, residuals = profile.fit(origins[::sharing])
        by_part = one_hot(profile.design.part, len(PARTS)).T * effects[:, None]
        flat = by_part.reshape(-1, effects.shape[1]) @ profile.design.columns.T
        self._parts = flat.reshape(len(effects), len(PARTS), -1).clip(-15, 15)
        self._effect = self._parts.sum(axis=1)
        self._residuals = np.zeros(self._effect.shape, np.float32)
        self._residuals[:, profile.sold] = residuals.clip(-1, 1)
        self.sold = np.zeros(len(series.sales), bool)
        self.sold[profile.sold] = True
        self._sales = np.where(self.sold, series.sales, 1)
        self.count = np.searchsorted(profile.sold, origins)
        """How many periods with sales came before."""
        self._measure_levels(np.r_[0, profile.sold])

    def _measure_levels(self, sold: Array) -> None:
        """Fading means of sales net of the profile. They skip the periods without sales, however many."""
        clock = self._series.clock
        back = np.arange(clock.year)
        there, at = self.count[:, None] > back, sold[(self.count[:, None] - back).clip(0)]
        fading = 0.5 ** (back[:, None] / np.r_[clock.half_life, clock.month * _OTHER_HALF_LIVES])
        net = self._sales[at] / np.exp(self._effect[self._fit, at]) * there
        levels = net @ fading / (there @ fading + _TINY)
        self._level = levels[:, :1]
        self.other_levels = np.log((levels[:, 1:] + _TINY) / (self._level + _TINY)).clip(-1, 1)
        there, at = there[:, : clock.month, None], at[:, : clock.month]
        self._recent = (self._parts[self._fit, :, at] * there).sum(axis=1) / there.sum(axis=1).clip(1)
        self.scale = self._level[:, 0] * np.exp(self._recent.sum(axis=1))

    def effects(self, targets: Array) -> Array:
        """Each part of the profile's effect on log sales, relative to the recent past's."""
        return np.asarray(self._parts[self._fit, :, targets] - self._recent[:, None])

    def surprise(self, at: Array) -> Array:
        """Log sales over what the profile and the level expect, or 0 without sales."""
        logs = np.log(self._sales[at]) - np.log(self._level + _TINY) - self._effect[self._fit, at]
        return np.asarray(logs.clip(-1, 1) * self.sold[at])

    def same_weekday(self, targets: Array) -> Array:
        """What the profile has lately missed on each target's weekday."""
        week = self._series.clock.week
        last = self._origins - week + np.arange(week)
        means = self._mean_residual(last[..., None] - week * np.arange(12))
        return np.take_along_axis(means, (targets - self._origins) % week, axis=1)

    def echoes(self, targets: Array) -> Array:
        """What it missed on each target's likes in earlier years."""
        return self._mean_residual(self._series.calendar.echoes[targets])

    def _mean_residual(self, at: Array) -> Array:
        """Over the last axis, latest first, and shrunk towards zero where few are in the past."""
        shape = (-1,) + (1,) * (at.ndim - 1)
        usable = (at >= 0) & (at < self._origins.reshape(shape))
        at = at * usable
        usable &= self.sold[at]
        weights = 0.8 ** np.arange(at.shape[-1])
        residuals = self._residuals[self._fit.reshape(shape), at]
        return np.asarray((residuals * usable) @ weights / (usable @ weights + 0.5))
