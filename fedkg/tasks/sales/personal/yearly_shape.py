"""Forecasts that repeat earlier years' shape at today's level: a series' own shape, and its group's.

A shape is sales over their yearly mean. The group's comes from the series' peers in the silo and from its
category's released profile. Results are [series, origins, ...], and read nothing from an origin on.
"""

import numpy as np

from fedkg.tasks.sales.common.asof_features import AsOfFeatures, without_spikes
from fedkg.tasks.sales.common.calendar import MAX_HISTORY_YEARS, Array
from fedkg.tasks.sales.common.occurrence import outage_known_from
from fedkg.tasks.sales.common.panel import gather, masked_median

# All tuned.
_YEAR_DECAY = 0.7
_RELEASED_WEIGHT = 0.2  # Beside 1 for the peers' last year.
_HALF_LIFE = 0.5  # Of the level, as a multiple of `TimeGrid.month`.
_REVERSION = 0.55  # How far the level returns to the year's mean within a year.
_PEAK_DEVIATIONS, _MIN_PEAK = 5, 0.1
_TINY = 1e-30


def _at(values: Array, periods: Array) -> Array:
    """`values` [series, origins, periods] at `periods` [series or 1, origins, ...]."""
    taken = np.take_along_axis(values, periods.reshape(*periods.shape[:2], -1).clip(0), axis=-1)
    return taken.reshape(*taken.shape[:2], *periods.shape[2:])


def _ratio(numerator: Array, denominator: Array) -> Array:
    """NaN where the denominator is not positive."""
    return np.asarray(numerator / np.where(denominator > _TINY, denominator, np.nan))


def _log(values: Array) -> Array:
    return np.asarray(np.log(values.clip(1e-3, 1e3)))


class YearlyShapes:
    def __init__(self, asof: AsOfFeatures, flagged: Array, peers: Array, released: Array | None) -> None:
        """The arrays are [series, periods]: rare events such as holidays, peers' sales, the profile."""
        series, grid, origins = asof.series, asof.schema.grid, asof.origins
        self._asof, self._grid, daily = asof, grid, grid.week > 1
        self._count = 2 * grid.month if daily else max(grid.year // 2, grid.month)
        recent = origins - 1 - np.arange(self._count)
        self._periods = np.c_[recent, asof.targets][None]
        years = int(np.clip(-(-(asof.targets.max() + 1) // grid.year), 1, MAX_HISTORY_YEARS - 1))
        self._lags = _aligned_lags(series.calendar.matching_periods[:, :years], flagged)[
            :, self._periods[0].clip(0)
        ]
        self._weights = _YEAR_DECAY ** np.arange(years)
        self._released = np.ones(series.sales.shape) if released is None else released

        # Days without sales are left to the hurdle model. Weeks and months without are part of the season.
        usable = (asof.sold if daily else np.isfinite(series.sales))[:, None]
        usable = usable & (outage_known_from(series.sales, asof.sold, grid)[:, None] > origins)
        earlier = np.arange(series.sales.shape[1]) < origins
        effect = np.exp(asof.effect_within_year().clip(-5, 5))
        adjusted = _ratio(series.sales.clip(0)[:, None] / effect, asof.scale[..., None]).clip(max=1e6)
        adjusted = np.where(usable & earlier, adjusted, np.nan)
        self._recent, self._effect = _at(adjusted, recent[None]), _at(effect, asof.targets[None])
        self._recent[:, recent < 0] = np.nan

        by_year, self._yearly_mean = self._by_year(adjusted)
        own_sum, own_weight = self._summed(by_year)
        peer_sum, peer_weight = self._summed(self._by_year(np.where(earlier, peers[:, None], np.nan))[0])
        if not daily:
            # The peers' sales still hold the effects of their columns, which are taken to be this series'.
            usual = (effect * earlier).sum(axis=-1, keepdims=True) / earlier.sum(axis=-1, keepdims=True).clip(
                1
            )
            then = np.where(self._lags[..., 0] >= 0, _at(effect, self._lags[..., 0]), usual)
            peer_sum = peer_sum * usual / np.maximum(then, _TINY)
        weight = 1e-3 if released is None else _RELEASED_WEIGHT
        group = (peer_sum + weight * self._released[:, self._periods[0].clip(0)]) / (peer_weight + weight)
        own = (own_sum + 0.02 * group) / (own_weight + 0.02)
        self._ahead = np.s_[:, :, self._count :]
        self.own, self.group = self._forecast(own), self._forecast(group)
        """In units of the window's scale. [series, origins, leads]"""
        self.years = own_weight[self._ahead]
        """The weight of the earlier years that `own` rests on."""
        self._by_year_ahead, self._own_shape, self._group_shape = by_year[self._ahead], own, group
        self._flagged = flagged[:, asof.targets]

    def _by_year(self, values: Array) -> tuple[Array, Array]:
        """Each earlier year's shape [series, origins, periods, years], and the last year's mean."""
        year, origins = self._grid.year, self._asof.origins
        index = origins[..., None] - year * np.arange(1, len(self._weights) + 1)[:, None] + np.arange(year)
        blocks = np.where(index >= 0, _at(values, index[None]), np.nan)
        known = np.isfinite(blocks)
        blocks = np.where(known, blocks, 0)
        # A part of a year is compared with the same part of the profile, or of the last year.
        mean = _ratio(
            blocks[:, :, 0].sum(-1), (self._released[:, index[:, 0].clip(0)] * known[:, :, 0]).sum(-1)
        )
        growth = _ratio((blocks * known[:, :, :1]).sum(-1), (blocks[:, :, :1] * known).sum(-1))
        means = mean[..., None] * growth
        lagged = np.where(self._lags >= 0, _at(values, self._lags), np.nan)
        return _ratio(lagged, means[:, :, None]).clip(max=year), mean[..., None]

    def _summed(self, by_year: Array) -> tuple[Array, Array]:
        known = np.isfinite(by_year)
        return np.where(known, by_year, 0) @ self._weights, known @ self._weights

    def _forecast(self, shape: Array) -> Array:
        """The level is an exponentially weighted ratio of recent sales to their shape."""
        then, ahead, known = shape[..., : self._count] + 0.01, shape[self._ahead], np.isfinite(self._recent)
        ratios = without_spikes(np.where(known, self._recent, 0) / then, known)
        decay = 0.5 ** (np.arange(self._count) / (_HALF_LIFE * self._grid.month))
        weights = decay * known * np.minimum(then, 1 / then)
        # Out of season, or with no recent rows, the year's mean is all that is known.
        yearly, doubt = np.nan_to_num(self._yearly_mean), 0.01 * decay.sum()
        level = ((ratios * weights).sum(-1, keepdims=True) + doubt * yearly) / (
            weights.sum(-1, keepdims=True) + doubt
        )
        reversion = _REVERSION * np.minimum(np.arange(1, ahead.shape[-1] + 1) / self._grid.year, 1) ** 0.5
        level = level + reversion * (np.minimum(yearly, 2 * level) - level)
        probability = self._asof.probability
        forecast = (
            level * (ahead + 0.01) * self._effect * (probability if self._grid.week > 1 else probability > 0)
        )
        return np.asarray(forecast.clip(max=1e3), np.float32)

    def peaks(self) -> Array:
        """Where `own` departs from the smooth baseline by far more than noise, on two counts at least.

        The counts are each earlier year, the group, and a flag. So last year's bulk order is not repeated.
        """
        steps = np.abs(np.diff(_log(self._recent), axis=-1))
        noise = masked_median(steps, np.isfinite(steps)) + (np.isfinite(steps).sum(-1, keepdims=True) < 4)
        bound, baseline = _MIN_PEAK + _PEAK_DEVIATIONS * noise, _log(self._asof.baseline)
        departure = _log(self.own) - baseline
        side, years = (
            np.sign(departure),
            _log(self._by_year_ahead) - _log(self._own_shape[self._ahead])[..., None],
        )
        counts = (side[..., None] * (years + departure[..., None]) > bound[..., None]).sum(axis=-1)
        counts += (side * (_log(self.group) - baseline) > bound).astype(int) + self._flagged
        peaks = (np.abs(departure) > bound) & (counts >= 2)
        # The smooth members spread a peak over its neighbours, which are taken too if the group agrees.
        padded = np.pad(peaks, ((0, 0), (0, 0), (1, 1)))
        agreed = np.abs(_log(self.own) - _log(self.group)) < _MIN_PEAK
        return np.asarray(peaks | ((padded[..., :-2] | padded[..., 2:]) & agreed))

    def features(self) -> dict[str, Array]:
        """For the trees. Forecasts are compared with the baseline."""
        baseline, ahead = self._asof.baseline + 0.01, self._ahead
        known = np.isfinite(self._recent)

        def recent_error(shape: Array) -> Array:
            errors = _log(self._recent) - _log(shape[..., : self._count])
            return masked_median(np.abs(errors - masked_median(errors, known)), known)

        return {
            "own_forecast": (self.own + 0.01) / baseline,
            "group_forecast": (self.group + 0.01) / baseline,
            "own_over_group": (self.own + 0.01) / (self.group + 0.01),
            "own_shape": self._own_shape[ahead],
            "group_shape": self._group_shape[ahead],
            "last_year_over_own": self._by_year_ahead[..., 0] / (self._own_shape[ahead] + 0.01),
            "years": self.years,
            "yearly_mean": self._yearly_mean,
            "own_recent_error": recent_error(self._own_shape),
            "group_recent_error": recent_error(self._group_shape),
        }


def _aligned_lags(lags: Array, flagged: Array) -> Array:
    """Move a lag by one period where that matches a flag, as a holiday moves. [series, periods, years]"""
    aligned = np.broadcast_to(lags, (len(flagged), *lags.shape))
    if not flagged.any():
        return aligned
    for shift in (-1, 1):
        moved = np.broadcast_to(lags + shift, aligned.shape)
        now, then = (
            gather(flagged, each.clip(0, len(lags) - 1)) == flagged[..., None] for each in (aligned, moved)
        )
        aligned = np.where(~now & then & (moved >= 0) & (lags >= 0), moved, aligned)
    return aligned
