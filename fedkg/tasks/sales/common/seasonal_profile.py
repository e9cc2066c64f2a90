"""The seasonal profile: a ridge regression of log sales on the calendar and the known-ahead columns.

It is fitted to each series, on the periods with sales. Both sides are detrended by their trailing mean, so a
drifting level does not bias it, and a fit at some origin reads nothing from that origin on.
"""

from dataclasses import dataclass

import numpy as np

from fedkg.tasks.sales.common.calendar import Array, Calendar, Term, one_hot
from fedkg.tasks.sales.common.panel import over_marked, trailing_mean
from fedkg.tasks.sales.common.series import FeatureSchema, Series

COMPONENTS = ("week", "month", "year", "columns")
_HALF_LIFE_YEARS = 2  # Tuned.
_MAIN_EFFECT_STD = 0.3  # Tuned. The few terms with so wide a prior explain most of the variance.
_GROWTH = 1.5  # Tuned: about how far a first fit falls short of a strong effect.


@dataclass(frozen=True)
class Prior:
    """The Gaussian prior of the shared terms' coefficients, which come first. The rest have mean zero."""

    mean: Array
    """[regressors], or [series, regressors]."""
    std_factor: float = 1.0
    """Scales those terms' `prior_std`. It is small where the consortium's series are much alike."""


NO_PRIOR = Prior(np.zeros(0, np.float32))


def _channel_terms(calendar: Calendar, values: Array, numeric: bool) -> dict[str, Term]:
    """One known-ahead channel's terms. Sales also move before and after a closed day or a promotion."""
    grid, length = calendar.grid, values.shape[1]
    neighbours = (np.arange(length)[:, None] + (-1, 1, -2, 2, -3, 3)).clip(0, length - 1)
    terms = {
        "same_period": Term("columns", 0.35 if numeric else 0.2, values[..., None]),
        "lag_and_lead_1": Term("columns", 0.1, values[:, neighbours[:, :2]]),
    }
    if numeric and grid.week > 1:
        change = values - trailing_mean(values, grid.year // 4)
        terms["lags_and_leads_2_3"] = Term("columns", 0.045, values[:, neighbours[:, 2:]])
        terms["change_by_weekday"] = Term("columns", 0.09, one_hot(calendar.weekday, 7) * change[..., None])
    return terms


class DesignMatrix:
    """`columns` is [series, periods, regressors]: the calendar's terms, then each known-ahead channel's."""

    def __init__(self, series: Series, schema: FeatureSchema) -> None:
        terms = list(series.calendar.terms(schema.version).values())
        for channel, numeric in enumerate(schema.is_numeric(ahead=True)):
            terms += _channel_terms(series.calendar, series.known_ahead[..., channel], numeric).values()
        widths = [term.columns.shape[-1] for term in terms]
        self.columns = np.empty((*series.sales.shape, sum(widths)), np.float32)
        for term, end, width in zip(terms, np.cumsum(widths), widths, strict=True):
            self.columns[..., end - width : end] = term.columns
        self.prior_std = np.repeat([term.prior_std for term in terms], widths)
        self.component = np.repeat([COMPONENTS.index(term.component) for term in terms], widths)


def regressor_owners(schema: FeatureSchema) -> Array:
    """Each regressor's index into the schema's columns, or -1 for the calendar's."""
    calendar, values = Calendar(schema.grid, 0, 2), np.zeros((1, 2), np.float32)
    owners = [-1] * sum(term.columns.shape[-1] for term in calendar.terms(schema.version).values())
    for index, column in enumerate(schema.columns):
        for numeric in schema.with_columns([column]).is_numeric(ahead=True):
            terms = _channel_terms(calendar, values, numeric).values()
            owners += [index] * sum(term.columns.shape[-1] for term in terms)
    return np.array(owners)


def yearly_effect(prior: Prior, schema: FeatureSchema, calendar: Calendar) -> Array:
    """The effect of the time of year on log sales, by the prior's mean. [periods]"""
    terms = calendar.terms(schema.version).values()
    columns = np.hstack([term.columns * (term.component == "year") for term in terms])
    return np.asarray(columns @ prior.mean[: columns.shape[1]])


class SeasonalProfile:
    def __init__(self, series: Series, schema: FeatureSchema, prior: Prior) -> None:
        self.design, month = DesignMatrix(series, schema), schema.grid.month
        columns, positive = self.design.columns, series.sales > 0
        logs = np.log(np.where(positive, series.sales, 1))
        self.sold = positive & (logs > over_marked(lambda x: trailing_mean(x, month), logs, positive) - 3)
        """The periods with sales. Under 5% of the recent mean, as on a closed day, counts as none."""
        self._half_life = _HALF_LIFE_YEARS * schema.grid.year
        self._mean = np.zeros((len(columns), columns.shape[-1]), np.float32)
        self._mean[:, : prior.mean.shape[-1]] = prior.mean
        std = self.design.prior_std.copy()
        std[: prior.mean.shape[-1]] *= prior.std_factor
        first = columns[np.arange(len(columns)), self.sold.argmax(axis=1), None]
        self.varies = ((columns != first) & self.sold[..., None]).any(axis=1)
        """Whether a regressor takes several values in the periods with sales. [series, regressors]"""
        # A constant regressor would keep its prior anyway, so it is left out of the normal equations.
        self._varying = np.flatnonzero(self.varies.any(axis=0))[: schema.max_regressors]
        self._precision = std[self._varying] ** -2.0
        self._main = np.flatnonzero(self.design.prior_std[self._varying] >= _MAIN_EFFECT_STD)
        is_column = self.design.component[self._varying[self._main]] == COMPONENTS.index("columns")
        self._heavy_tailed = is_column & (schema.version > 1)
        unexplained = logs[..., None] - columns @ self._mean[..., None]
        rows = np.concatenate([columns.take(self._varying, axis=-1), unexplained], axis=-1)
        self._detrended = over_marked(lambda x: x - trailing_mean(x, month * 3 // 2), rows, self.sold)
        self._detrended[..., -1] = self._detrended[..., -1].clip(-1, 1)

    def fit(self, origins: Array) -> tuple[Array, Array]:
        """Coefficients [series, origins, regressors] and residuals [series, origins, periods]."""
        count, length, size = self._detrended.shape
        moments, total_weight = np.zeros((count, size, size)), np.zeros(count)
        offsets, previous = np.zeros((count, len(origins), size - 1)), 0
        for i, origin in enumerate(origins):
            span = slice(previous, min(origin, length))
            rows, weights = self._detrended[:, span], 0.5 ** ((origin - np.r_[span]) / self._half_life)
            decay = 0.5 ** ((origin - previous) / self._half_life)
            moments = decay * moments + (rows.mT * weights) @ rows
            total_weight, previous = decay * total_weight + self.sold[:, span] @ weights, span.stop
            offsets[:, i] = self._solve(moments, total_weight)
        coefficients = np.repeat(self._mean[:, None], len(origins), axis=1)
        coefficients[..., self._varying] += offsets
        return coefficients, self._detrended[:, None, :, -1] - offsets @ self._detrended[..., :-1].mT

    def _solve(self, moments: Array, total_weight: Array) -> Array:
        """The penalty grows with the noise variance, which a first fit of the main effects estimates."""
        gram, cross, total, main = moments[:, :-1, :-1], moments[:, :-1, -1:], moments[:, -1, -1], self._main

        def ridge(gram: Array, cross: Array, precision: Array, sum_of_squares: Array) -> Array:
            variance = (sum_of_squares + 0.02) / (total_weight + 1) + 1e-4
            return np.linalg.solve(
                gram + (variance[:, None] * precision)[..., None] * np.eye(gram.shape[-1]), cross
            )

        precision, own_gram = np.tile(self._precision, (len(gram), 1)), gram[:, main][..., main]
        first_fit = ridge(own_gram, cross[:, main], precision[:, main], total)
        unexplained = total - (first_fit * cross[:, main]).sum(axis=(1, 2))
        if self._heavy_tailed.any():
            # One step of EM for a heavy-tailed prior, as a price's effect can be many times the usual one.
            strong = self._heavy_tailed
            precision[:, main[strong]] = np.minimum(
                precision[:, main[strong]], 1 / ((_GROWTH * first_fit[:, strong, 0]) ** 2 + 1e-9)
            )
            first_fit = ridge(own_gram, cross[:, main], precision[:, main], unexplained)
            unexplained = total - (first_fit * cross[:, main]).sum(axis=(1, 2))
        return ridge(gram, cross, precision, unexplained)[..., 0]
