"""The seasonal profile: a ridge regression of log sales on the calendar and the known-ahead columns.

It is fitted on the periods with sales. Both sides are detrended by their trailing mean, so a drifting level
does not bias it, and a fit at some origin reads nothing from that origin on.
"""

from dataclasses import dataclass

import numpy as np

from fedkg.tasks.sales.common.calendar import Array, Term, one_hot
from fedkg.tasks.sales.common.series import FeatureSchema, Series

COMPONENTS = ("week", "month", "year", "columns")
_HALF_LIFE_YEARS = 2  # Tuned.
_MAIN_EFFECT_STD = 0.3  # Tuned. The few terms with so wide a prior explain most of the variance.


@dataclass(frozen=True)
class Prior:
    """The Gaussian prior of the shared terms' coefficients, which come first. The rest have mean zero."""

    mean: Array
    std_factor: float = 1.0
    """Scales those terms' `prior_std`. It is small where the consortium's series are much alike."""


NO_PRIOR = Prior(np.zeros(0, np.float32))


def _trailing_mean(values: Array, count: int) -> Array:
    """The mean of up to `count` earlier rows. The first row has none, and gets itself."""
    sums = np.cumsum(values, axis=0)
    sums[count:] -= sums[:-count].copy()
    counts = np.minimum(np.arange(1, len(values)), count).astype(values.dtype)
    return np.concatenate([values[:1], (sums[:-1].T / counts).T])


def _channel_terms(series: Series, values: Array, numeric: bool) -> dict[str, Term]:
    """One known-ahead channel's terms. Sales also move before and after a closed day or a promotion."""
    grid, weekday = series.calendar.grid, series.calendar.weekday
    shifted = values[(np.arange(len(values))[:, None] + (-1, 1, -2, 2, -3, 3)).clip(0, len(values) - 1)]
    terms = {
        "same_period": Term("columns", 0.35 if numeric else 0.2, values[:, None]),
        "lag_and_lead_1": Term("columns", 0.1, shifted[:, :2]),
    }
    if numeric and grid.week > 1:
        change = values - _trailing_mean(values, grid.year // 4)
        terms["lags_and_leads_2_3"] = Term("columns", 0.045, shifted[:, 2:])
        terms["change_by_weekday"] = Term("columns", 0.09, one_hot(weekday, 7) * change[:, None])
    return terms


class DesignMatrix:
    """`columns` is [periods, regressors]: the calendar's terms, then each known-ahead channel's in turn."""

    def __init__(self, series: Series, schema: FeatureSchema) -> None:
        terms = list(series.calendar.terms.values())
        for values, numeric in zip(series.known_ahead.T, schema.is_numeric(ahead=True), strict=True):
            terms += _channel_terms(series, values, numeric).values()
        widths = [term.columns.shape[1] for term in terms]
        self.columns = np.hstack([term.columns for term in terms], dtype=np.float32)
        self.prior_std = np.repeat([term.prior_std for term in terms], widths)
        self.component = np.repeat([COMPONENTS.index(term.component) for term in terms], widths)


class SeasonalProfile:
    def __init__(self, series: Series, schema: FeatureSchema, prior: Prior) -> None:
        self.design = DesignMatrix(series, schema)
        positive = np.flatnonzero(series.sales > 0)
        logs = np.log(series.sales[positive])
        self.sold = positive[logs > _trailing_mean(logs, schema.grid.month) - 3]
        """The periods with sales. Under 5% of the recent mean, as on a closed day, counts as none."""
        self._half_life = _HALF_LIFE_YEARS * schema.grid.year
        self._mean = np.zeros(len(self.design.prior_std), np.float32)
        self._mean[: len(prior.mean)] = prior.mean
        std = self.design.prior_std.copy()
        std[: len(prior.mean)] *= prior.std_factor
        columns = self.design.columns[self.sold]
        # A constant regressor would keep its prior anyway, so it is left out of the normal equations.
        self._varying = np.flatnonzero((columns != columns[:1]).any(axis=0))[: schema.max_regressors]
        self._precision = std[self._varying] ** -2.0
        self._main = np.flatnonzero(self.design.prior_std[self._varying] >= _MAIN_EFFECT_STD)
        rows = np.c_[columns[:, self._varying], np.log(series.sales[self.sold]) - columns @ self._mean]
        self._detrended = rows - _trailing_mean(rows, schema.grid.month * 3 // 2)
        self._detrended[:, -1] = self._detrended[:, -1].clip(-1, 1)

    def fit(self, origins: Array) -> tuple[Array, Array]:
        """Coefficients [origins, regressors] and residuals [origins, sold periods], for ascending origins."""
        moments = np.zeros((len(self._varying) + 1,) * 2)
        offsets = np.zeros((len(origins), len(self._varying)))
        total_weight, start, previous = 0.0, 0, 0
        for i, (origin, end) in enumerate(zip(origins, np.searchsorted(self.sold, origins), strict=True)):
            rows = self._detrended[start:end]
            weights = 0.5 ** ((origin - self.sold[start:end]) / self._half_life)
            decay = 0.5 ** ((origin - previous) / self._half_life)
            moments = decay * moments + (rows.T * weights) @ rows
            total_weight, start, previous = decay * total_weight + weights.sum(), end, origin
            offsets[i] = self._solve(moments, total_weight)
        coefficients = np.tile(self._mean, (len(origins), 1))
        coefficients[:, self._varying] += offsets
        return coefficients, self._detrended[:, -1] - offsets @ self._detrended[:, :-1].T

    def _solve(self, moments: Array, total_weight: float) -> Array:
        """The penalty grows with the noise variance, which a first fit of the main effects estimates."""
        gram, cross, total, main = moments[:-1, :-1], moments[:-1, -1], moments[-1, -1], self._main

        def penalty(sum_of_squares: float) -> Array:
            return np.asarray(((sum_of_squares + 0.02) / (total_weight + 1) + 1e-4) * self._precision)

        first_fit = np.linalg.solve(gram[main][:, main] + np.diag(penalty(total)[main]), cross[main])
        return np.linalg.solve(gram + np.diag(penalty(total - first_fit @ cross[main])), cross)
