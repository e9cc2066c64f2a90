"""The network's inputs. A window is one series at one forecast origin, scaled by its own history.

Sales and past-only columns are read strictly before the origin, except for `target`, which is never an
input. Stored weights depend on the order of the features. Their scales and clips are tuned.
"""

from typing import TypeAlias

import numpy as np

from fedkg.tasks.sales.common.asof_features import AsOfFeatures
from fedkg.tasks.sales.common.calendar import Array

Windows: TypeAlias = dict[str, Array]
"""With the window on axis 0:

past [periods, channels], summary [channels], future [leads, channels]: the network's inputs
baseline [leads]: the forecast before the network's factor, in units of `scale`
scale: the series' typical sales at the origin, or 0 if it has sold nothing yet
is_new: whether nothing was observed before the origin
target, mask [leads]: sales in units of `scale`, and 1 where they can be trained on
"""

_LOG_GAIN = 4.0  # Log ratios are mostly within 0.2; this brings them to the size of the other inputs.


def build_windows(asof: AsOfFeatures) -> Windows:
    """Series by series, each with its origins in order."""
    series, schema, origins, targets = asof.series, asof.schema, asof.origins, asof.targets
    last, observed = series.sales.shape[1] - 1, np.isfinite(series.sales)
    lead = np.arange(targets.shape[1])[None, None]
    context = origins + np.arange(-schema.grid.context, 0)
    started, context = context >= 0, context.clip(0)
    weights = (started / started.sum(axis=1, keepdims=True).clip(1)).astype(np.float32)[:, None]
    ahead_mean, past_mean = (weights @ each[:, context] for each in (series.known_ahead, series.past_only))
    past_change = (series.past_only[:, context] - past_mean).clip(-2, 2)
    neighbours = (targets[..., None] + (-1, 0, 1)).clip(0, last)
    ahead_change = (series.known_ahead[:, neighbours] - ahead_mean[:, :, None]).clip(-2, 2)

    # For each period of the context, which the TCN encodes. Changes are from the context's mean.
    past = started[..., None] * stack_channels(
        log_residual=_LOG_GAIN * asof.log_residuals(context),
        had_sales=asof.sold[:, context],
        observed=observed[:, context],
        past_only_change=past_change[..., schema.is_numeric(ahead=False)],
    )
    # Once for the window. With the level ratios, the network can choose a faster or a slower level.
    summary = stack_channels(
        history_length=np.log1p(asof.periods_sold) / 2 - 2.5,
        under_a_year=asof.periods_sold < 0.9 * schema.grid.year,
        mean_absolute_residual=np.abs(past[..., 0]).mean(axis=-1),
        level_ratios=_LOG_GAIN * asof.level_ratios,
        known_ahead_mean=np.tanh(ahead_mean[:, :, 0] / 2),
        past_only_mean=np.tanh(past_mean[:, :, 0] / 2),
    )
    # For each period to forecast. Known-ahead columns are also given for the periods on either side.
    future = stack_channels(
        lead_over_horizon=np.broadcast_to(np.minimum(lead / schema.horizon, 1), asof.baseline.shape),
        lead_decay=np.exp(-lead / 3),
        occurrence=asof.probability,
        seasonal_effects=_LOG_GAIN / 2 * asof.effects.clip(-1, 1),
        weekday_residual=_LOG_GAIN * asof.weekday_residuals,
        yearly_residuals=_LOG_GAIN * asof.yearly_residuals,
        **{name: values[None, targets] for name, values in series.calendar.features.items()},
        known_ahead_change=ahead_change.reshape(*asof.baseline.shape, -1),
    )
    scale = asof.scale[..., None]
    mask = observed[:, targets] & (scale > 0)
    target = np.divide(series.sales[:, targets], scale, out=np.zeros(mask.shape), where=mask)
    return by_window(
        past=past,
        summary=summary,
        future=future,
        baseline=asof.baseline,
        scale=asof.scale,
        is_new=(np.cumsum(observed, axis=1) - observed)[:, origins[:, 0]] == 0,
        target=target.clip(0, 1e3).astype(np.float32),
        mask=mask.astype(np.float32),
    )


def by_window(**arrays: Array) -> Windows:
    """Join each array's axes of series and origins."""
    return {name: each.reshape(len(each) * each.shape[1], *each.shape[2:]) for name, each in arrays.items()}


def stack_channels(**features: Array) -> Array:
    """Concatenate named features, in order, as channels. Those of the first's rank are one channel each."""
    shape = next(iter(features.values())).shape
    channels = [values[..., None] if values.ndim == len(shape) else values for values in features.values()]
    whole = [np.broadcast_to(values, (*shape, values.shape[-1])) for values in channels]
    return np.concatenate(whole, axis=-1, dtype=np.float32)


def concatenate(parts: list[Windows]) -> Windows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def select(windows: Windows, index: Array) -> Windows:
    return {name: values[index] for name, values in windows.items()}
