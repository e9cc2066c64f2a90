"""The network's inputs. A window is one series at one forecast origin, scaled by its own history.

Sales and past-only columns are read strictly before the origin, except for `target`, which is never an
input. Stored weights depend on the order of the features. Their scales and clips are tuned.
"""

from typing import TypeAlias

import numpy as np

from fedkg.tasks.sales.common.asof_features import AsOfFeatures
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.occurrence import occurrence
from fedkg.tasks.sales.common.seasonal_profile import Prior
from fedkg.tasks.sales.common.series import FeatureSchema, Series

Windows: TypeAlias = dict[str, Array]
"""With the window on axis 0:

past [periods, channels], summary [channels], future [leads, channels]: the network's inputs
baseline [leads]: the forecast before the network's factor, in units of `scale`
scale: the series' typical sales at the origin, or 0 if it has sold nothing yet
is_new: whether nothing was observed before the origin
target, mask [leads]: sales in units of `scale`, and 1 where they can be trained on
"""

_LOG_GAIN = 4.0  # Log ratios are mostly within 0.2; this brings them to the size of the other inputs.


def build_windows(series: Series, schema: FeatureSchema, prior: Prior, origins: Array, leads: int) -> Windows:
    """`origins` are ascending indices into the series. Lead 0 is the origin itself."""
    last, observed = len(series.sales) - 1, np.isfinite(series.sales)
    lead = np.tile(np.arange(leads), (len(origins), 1))
    targets = (origins[:, None] + lead).clip(max=last)
    context = origins[:, None] + np.arange(-schema.grid.context, 0)
    started, context = context >= 0, context.clip(0)
    weights = (started / started.sum(axis=1, keepdims=True).clip(1)).astype(np.float32)[:, None]
    ahead_mean, past_mean = (weights @ values[context] for values in (series.known_ahead, series.past_only))
    past_change = (series.past_only[context] - past_mean).clip(-2, 2)
    neighbours = (targets[..., None] + (-1, 0, 1)).clip(0, last)
    ahead_change = (series.known_ahead[neighbours] - ahead_mean[:, None]).clip(-2, 2)
    asof = AsOfFeatures(series, schema, prior, origins)
    probability = occurrence(series, schema, asof.sold, origins, targets)
    effects = asof.seasonal_effects(targets)

    # For each period of the context, which the TCN encodes. Changes are from the context's mean.
    past = started[..., None] * _stack(
        log_residual=_LOG_GAIN * asof.log_residuals(context),
        had_sales=asof.sold[context],
        observed=observed[context],
        past_only_change=past_change[..., schema.is_numeric(ahead=False)],
    )
    # Once for the window. With the level ratios, the network can choose a faster or a slower level.
    summary = _stack(
        history_length=np.log1p(asof.periods_sold) / 2 - 2.5,
        under_a_year=asof.periods_sold < 0.9 * schema.grid.year,
        mean_absolute_residual=np.abs(past[..., 0]).mean(axis=1),
        level_ratios=_LOG_GAIN * asof.level_ratios,
        known_ahead_mean=np.tanh(ahead_mean[:, 0] / 2),
        past_only_mean=np.tanh(past_mean[:, 0] / 2),
    )
    # For each period to forecast. Known-ahead columns are also given for the periods on either side.
    future = _stack(
        lead_over_horizon=np.minimum(lead / schema.horizon, 1),
        lead_decay=np.exp(-lead / 3),
        occurrence=probability,
        seasonal_effects=_LOG_GAIN / 2 * effects.clip(-1, 1),
        weekday_residual=_LOG_GAIN * asof.weekday_residuals(targets),
        yearly_residuals=_LOG_GAIN * asof.yearly_residuals(targets),
        **{name: values[targets] for name, values in series.calendar.features.items()},
        known_ahead_change=ahead_change.reshape(*targets.shape, -1),
    )
    mask = observed[targets] & (asof.scale[:, None] > 0)
    target = np.divide(series.sales[targets], asof.scale[:, None], out=np.zeros(targets.shape), where=mask)
    return {
        "past": past,
        "summary": summary,
        "future": future,
        "baseline": (probability * np.exp(effects.sum(axis=-1).clip(-3, 3))).astype(np.float32),
        "scale": asof.scale,
        "is_new": np.searchsorted(np.flatnonzero(observed), origins) == 0,
        "target": target.clip(0, 1e3).astype(np.float32),
        "mask": mask.astype(np.float32),
    }


def _stack(**features: Array) -> Array:
    """Concatenate named features, in order, as channels. Those shaped like the first are one channel each."""
    rank = next(iter(features.values())).ndim
    channels = [values[..., None] if values.ndim == rank else values for values in features.values()]
    return np.concatenate(channels, axis=-1, dtype=np.float32)


def concatenate(parts: list[Windows]) -> Windows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def select(windows: Windows, index: Array) -> Windows:
    return {name: values[index] for name, values in windows.items()}
