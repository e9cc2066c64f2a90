"""The distribution of a forecast's errors, for quantiles of single periods and of totals.

The student gives each forecast a lower and an upper width. An error over the width on its side is a score,
and the scores' quantiles on backtests are the calibration (conformal prediction).
"""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from fedkg.service.settings import Settings
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.windows import Windows

INTERVAL = (0.1, 0.9)
_NORMAL = NormalDist()
_KNOTS = np.linspace(-2, 2, 17) * _NORMAL.inv_cdf(INTERVAL[1])
"""The normal scores at which the quantiles are kept: from 0.5% to 99.5%, the interval's ends among them."""
_NORMAL_SCORES = tuple(np.linspace(-2, 2, len(_KNOTS)).tolist())
_PRIOR_SCORES, _PRIOR_PAIRS, PRIOR_SERIES = 20, 20, 10

Correlation = Annotated[float, Field(ge=0, le=1)]


class Correlations(Settings):
    """Between two errors in one total. The defaults are tuned."""

    same_series: Correlation = 0.4
    same_period: Correlation = 0.25
    neither: Correlation = 0.1

    @classmethod
    def fit(cls, scores: Array, series: Array, origins: Array, groups: Array) -> Self:
        """By the method of moments. `scores` are [windows, leads], NaN where unknown."""
        window, lead = np.nonzero(np.isfinite(scores))
        values, ones = scores[window, lead].clip(-4, 4), np.ones(len(window))
        totals = pair_codes(groups[window], origins[window])
        products, pairs = (
            _pair_sums(each, totals, series[window], lead).sum(axis=1) for each in (values, ones)
        )
        variance, prior = products[0] / max(pairs[0], 1) + 1e-9, np.array(list(cls().model_dump().values()))
        found = (products[1:] / variance + _PRIOR_PAIRS * prior) / (pairs[1:] + _PRIOR_PAIRS)
        return cls(**dict(zip(cls.model_fields, found.clip(0, 1).tolist(), strict=True)))

    def of_totals(self, widths: Array, totals: Array, series: Array, periods: Array) -> Array:
        """The width of each total, from those of its rows. `totals` number them from 0."""
        sums = _pair_sums(widths.astype(float), totals, series, periods)
        return np.asarray(np.sqrt([1, self.same_series, self.same_period, self.neither] @ sums.clip(0)))


def pair_codes(first: Array, second: Array) -> Array:
    """Number the distinct pairs of two arrays of integers."""
    second = second - second.min(initial=0)
    return np.unique(first.astype(np.int64) * (second.max(initial=0) + 1) + second, return_inverse=True)[1]


def _pair_sums(values: Array, totals: Array, series: Array, periods: Array) -> Array:
    """Sums of products of two rows of one total: the same row, series or period, and neither. [4, totals]"""

    def within(part: Array) -> Array:
        cell = pair_codes(totals, part)
        return np.bincount(totals, values * np.bincount(cell, values)[cell])

    own, by_series, by_period = np.bincount(totals, values**2), within(series), within(periods)
    return np.stack(
        [
            own,
            by_series - own,
            by_period - own,
            np.bincount(totals, values) ** 2 - by_series - by_period + own,
        ]
    )


class WidthFactors(Settings):
    """Mondrian conformal prediction: small, large and irregular series are each calibrated to 80%."""

    log_sizes: tuple[float, float, float]
    by_size: tuple[float, float, float]
    """For regular series of those sizes, and interpolated between them."""
    irregular: float

    @classmethod
    def fit(cls, scores: Array, windows: Windows) -> Self | None:
        """A group of few series keeps a factor near 1."""
        known, logs = np.isfinite(scores), np.log(windows["scale"])
        if not known.any():
            return None
        overall, irregular = interval_size(scores[known]), _is_irregular(windows)

        def factor(members: Array) -> float:
            rows = known & members[:, None]
            count = len(np.unique(windows["series"][rows.any(axis=1)]))
            ratio = np.clip(interval_size(scores[rows]) / overall, 0.25, 4) if count else 1
            return float(ratio ** (count / (count + PRIOR_SERIES)))

        third = np.searchsorted(np.quantile(logs, [1 / 3, 2 / 3]), logs)
        return cls.parse(
            {
                "log_sizes": np.quantile(logs, [1 / 6, 1 / 2, 5 / 6]).tolist(),
                "by_size": [factor(~irregular & (third == at)) for at in range(3)],
                "irregular": factor(irregular),
            }
        )

    def of(self, windows: Windows) -> Array:
        """[windows, 1]"""
        regular = np.interp(np.log(windows["scale"] + 1e-300), self.log_sizes, self.by_size)
        return np.where(_is_irregular(windows), self.irregular, regular)[:, None]


def _is_irregular(windows: Windows) -> Array:
    return np.asarray(windows["intermittent"] | windows["lapsed"])


def interval_size(scores: Array) -> float:
    """The size that 80% of the scores stay within."""
    return float(np.quantile(np.abs(scores), INTERVAL[1] - INTERVAL[0])) + 1e-9


class Uncertainty(Settings):
    scores: tuple[float, ...] = Field(default=_NORMAL_SCORES, min_length=len(_KNOTS), max_length=len(_KNOTS))
    """The scores' quantiles at `_KNOTS`."""
    correlations: Mapping[str, Correlations] = Field(default_factory=dict)
    """By the column that a total is formed by. "" stands for any other total."""
    factors: WidthFactors | None = None

    @classmethod
    def normal(cls, stretch: float) -> Self:
        return cls(scores=tuple(stretch * score for score in _NORMAL_SCORES))

    @classmethod
    def fit(
        cls,
        scores: Array,
        weights: Array,
        correlations: Mapping[str, Correlations],
        factors: WidthFactors | None,
    ) -> Self:
        """Symmetric, as backtests say little of the next bias. Drawn to the normal where scores are few."""
        sizes, weights = np.abs(scores[weights > 0]), weights[weights > 0]
        if not len(sizes):
            return cls()
        found = np.quantile(
            sizes, [2 * _NORMAL.cdf(abs(knot)) - 1 for knot in _KNOTS], weights=weights, method="inverted_cdf"
        )
        normal, trust = np.abs(_NORMAL_SCORES), len(sizes) / (len(sizes) + _PRIOR_SCORES)
        found = found.clip(0.1 * normal, 10 * normal) ** trust * normal ** (1 - trust)
        return cls(
            scores=tuple((np.sign(_KNOTS) * found).tolist()), correlations=correlations, factors=factors
        )

    @property
    def stretch(self) -> float:
        """The score at the interval's upper end."""
        return float(np.interp(_NORMAL.inv_cdf(INTERVAL[1]), _KNOTS, self.scores))

    def quantiles(self, forecast: Array, widths: Array, levels: Sequence[float]) -> Array:
        """`widths` are [2, ...]. Past the last knot, scores grow as a normal's do. [levels, ...]"""
        normal = np.array([_NORMAL.inv_cdf(level) for level in levels])
        scores = np.interp(normal, _KNOTS, self.scores) * np.maximum(np.abs(normal) / _KNOTS[-1], 1)
        return np.stack([forecast + score * widths[int(score > 0)] for score in scores.tolist()]).clip(0)

    def correlations_by(self, column: str | None) -> Correlations:
        return self.correlations.get(column or "") or self.correlations.get("") or Correlations()
