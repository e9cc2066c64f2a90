"""What a series adds to its category's release: its yearly shape, and its price and promotion effects.

Each part is its values times a weight, and that weight, so the category's sums give weighted means.
"""

import numpy as np

from fedkg.tasks.sales.common.calendar import Array, Calendar, TimeGrid
from fedkg.tasks.sales.common.seasonal_profile import COMPONENTS, Prior, SeasonalProfile, regressor_owners
from fedkg.tasks.sales.common.series import FeatureSchema, Series

EASTER_SLOTS = 3
SHAPE_WEIGHT, EFFECT_WEIGHT = 0.4, 0.3
"""The weights' size beside the values, in log sales. Tuned, as is the rest."""
PEAK = 0.09
"""Log ratios are compressed beyond this, so that one peak does not take all of a series' norm."""
_EFFECTS_NORM = 0.35


def slots_in_year(grid: TimeGrid) -> int:
    return min(grid.year, 52)


def slot_count(grid: TimeGrid) -> int:
    return slots_in_year(grid) + EASTER_SLOTS * (grid.year >= 52)


def slots(calendar: Calendar) -> Array:
    """Each period's week, month or quarter of the year. The weeks around Easter have slots of their own."""
    grid, count = calendar.grid, slots_in_year(calendar.grid)
    if grid.year <= 12:
        return np.asarray(calendar.periods % count)
    slot = (calendar.year_phase * count).astype(np.int64).clip(max=count - 1)
    return np.where((calendar.easter_week >= 0) & (grid.year >= 52), count + calendar.easter_week, slot)


def effect_columns(schema: FeatureSchema) -> list[int]:
    """The indices of the known-ahead numbers."""
    return [i for i, column in enumerate(schema.columns) if column.ahead and column.kind == "number"]


def row_width(schema: FeatureSchema) -> int:
    """The shape and its weight, then the effects, then their weights."""
    return slot_count(schema.grid) + 1 + 2 * len(effect_columns(schema))


def category_row(series: Series, schema: FeatureSchema, prior: Prior) -> Array:
    """For a panel of one series. Its norm is at most 1."""
    profile = SeasonalProfile(series, schema, prior)
    coefficients = profile.fit(np.array([series.sales.shape[1]]))[0][0, 0]
    owners = regressor_owners(schema).tolist()
    main = [owners.index(column) for column in effect_columns(schema)]
    weights = profile.varies[0, main]
    effects = np.r_[(coefficients - prior.mean)[main] * weights, EFFECT_WEIGHT * weights]
    effects = _with_norm(effects, _EFFECTS_NORM)
    logs = np.log(np.where(profile.sold, series.sales, 1))[0]
    if schema.grid.week > 1:
        logs -= profile.design.columns[0] @ (
            coefficients * (profile.design.component != COMPONENTS.index("year"))
        )
    shape = _yearly_shape(logs, profile.sold[0], series.calendar)
    return np.concatenate([_with_norm(shape, max(1 - effects @ effects, 0) ** 0.5), effects])


def _with_norm(values: Array, norm: float) -> Array:
    return np.asarray(values * norm / max(float(np.linalg.norm(values)), 1e-12))


def _yearly_shape(logs: Array, sold: Array, calendar: Calendar) -> Array:
    """Log sales by slot, less their mean over the surrounding year. All zero with under a year of sales."""
    grid, size = calendar.grid, slot_count(calendar.grid)
    periods = np.flatnonzero(sold)
    if len(periods) < grid.year / 2 or periods[-1] - periods[0] + 1 < grid.year:
        return np.zeros(size + 1)
    start = (periods - grid.year // 2).clip(periods[0], periods[-1] + 1 - grid.year)
    first, end = np.searchsorted(periods, start), np.searchsorted(periods, start + grid.year)
    sums = np.r_[0, np.cumsum(logs[periods])]
    ratios = logs[periods] - (sums[end] - sums[first]) / (end - first)
    slot = slots(calendar)[periods]
    counts = np.bincount(slot, minlength=size)
    means = np.bincount(slot, ratios - np.median(ratios), size) / counts.clip(1)
    seen = np.flatnonzero(counts)
    return np.append(PEAK * np.arcsinh(np.interp(np.arange(size), seen, means[seen]) / PEAK), SHAPE_WEIGHT)
