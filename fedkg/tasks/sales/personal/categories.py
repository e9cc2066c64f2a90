"""The released profiles by category, denoised in the silo. This only post-processes a release."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedkg.tasks.sales.common import category_profiles as layout
from fedkg.tasks.sales.common.calendar import Array, Calendar
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.series import FeatureSchema, bucket_of

_CLEAR = 4  # Noise alone hardly ever takes a weight this many deviations from zero.


@dataclass(frozen=True)
class CategoryProfiles:
    column: str
    rows: Array
    """Each bucket's row in the next two. Unused buckets share the last row: the consortium's mean."""
    shapes: Array
    """Log sales by slot of the year. [rows, slots]"""
    effects: Array
    """What to add to the prior's main effect of each shared known-ahead number. [rows, columns]"""

    @classmethod
    def denoised(
        cls, column: str, sums: Array, deviation: float, schema: FeatureSchema, labels: Iterable[str]
    ) -> Self:
        """Keeps the categories of the silo's own `labels`, and any other that stands clear of the noise."""
        size = layout.slot_count(schema.grid)
        used = sums[:, size] > _CLEAR * deviation
        used[[bucket_of(label, len(sums)) for label in labels if label]] = True
        own = sums[used].astype(float)
        shapes = _shapes(own[:, :size], own[:, size], deviation, layout.slots_in_year(schema.grid))
        totals, weights = np.hsplit(own[:, size + 1 :], 2)
        # The non-negative garrote: an effect that noise could explain stays at the consortium's.
        totals = totals * (1 - 4 * deviation**2 / (totals**2 + 1e-12)).clip(0)
        effects = layout.EFFECT_WEIGHT * totals * _inverse(weights, 3 * deviation)
        rows = np.where(used, np.cumsum(used) - 1, used.sum())
        return cls(
            column,
            rows,
            shapes.astype(np.float32),
            np.pad(effects.clip(-4, 4), ((0, 1), (0, 0))).astype(np.float32),
        )

    def rows_of(self, panel: Panel) -> Array:
        buckets = np.array([bucket_of(label, len(self.rows)) for label in panel.labels(self.column)])
        return np.where(buckets < 0, len(self.shapes) - 1, self.rows[buckets])

    def yearly_shape(self, rows: Array, calendar: Calendar) -> Array:
        """Sales over their yearly mean. [series, periods]"""
        shapes = np.exp(self.shapes[rows])
        return np.asarray((shapes / shapes.mean(axis=1, keepdims=True))[:, layout.slots(calendar)])


def _inverse(weights: Array, deviation: float) -> Array:
    """1 / weight, fading to 0 where a weight is small beside its noise."""
    return np.asarray(weights.clip(0) / (weights**2 + deviation**2 + 1e-12))


def _shapes(sums: Array, weights: Array, deviation: float, year: int) -> Array:
    """A Wiener filter around the consortium's mean, then division by the weights."""
    count, size = sums.shape
    if not count:
        return np.zeros((1, size))
    total = sums.sum(axis=0)
    total *= max(1 - size * count * deviation**2 / (total @ total + 1e-12), 0)
    mean = total * _inverse(weights.sum(), 2 * deviation * count**0.5)
    residuals = sums - weights.clip(0)[:, None] * mean
    variances, axes = np.linalg.eigh(_covariance(residuals, year))
    signal = (variances - deviation**2).clip(0)
    # Categories with more series have more signal.
    excess = ((residuals**2).mean(axis=1) - deviation**2).clip(0)
    signal = signal * ((excess + excess.mean()) / (2 * excess.mean() + 1e-12))[:, None]
    filtered = (residuals @ axes * signal / (signal + deviation**2 + 1e-12)) @ axes.T
    shapes = layout.SHAPE_WEIGHT * np.vstack(
        [mean + filtered * _inverse(weights, 2 * deviation)[:, None], mean]
    )
    return np.asarray((layout.PEAK * np.sinh((shapes / layout.PEAK).clip(-9, 9))).clip(-2, 2))


def _covariance(residuals: Array, year: int) -> Array:
    """The sample covariance, shrunk towards a stationary one as far as categories are few."""
    count, size = residuals.shape
    sample = residuals.T @ residuals / count
    distance = (np.arange(year)[:, None] - np.arange(year)) % year
    stationary = np.diag(np.diag(sample))
    stationary[:year, :year] = (np.bincount(distance.ravel(), sample[:year, :year].ravel()) / year)[distance]
    share = count / (count + 2 * size)
    return np.asarray(share * sample + (1 - share) * stationary)
