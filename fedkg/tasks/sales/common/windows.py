"""What a network sees of one series from some origins: its past before each, and the periods from it on.

Every window is scaled by its own history alone. Sales, and the columns known only afterwards, are read
strictly before the origin; `actual` is the one exception, and is never an input.
"""

from typing import TypeAlias

import numpy as np

from fedkg.tasks.sales.common.asof_features import Hindsight
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.occurrence import chance_of_sales
from fedkg.tasks.sales.common.seasonal_profile import Prior
from fedkg.tasks.sales.common.series import Layout, Series

Windows: TypeAlias = dict[str, Array]
"""With the window on axis 0:

past [periods, channels], summary [channels], future [leads, channels]: the network's inputs
baseline [leads]: the forecast before the network's factor, in units of `scale`
scale: the series' usual sales at the origin, or 0 if it has sold nothing yet
new: whether there is no figure at all before the origin
actual, known [leads]: sales in units of `scale`, and 1 where there is a figure to learn from
"""

# Log ratios are mostly within 0.2; this brings them to the size of the other inputs.
_GAIN = 4.0


def windows(series: Series, layout: Layout, prior: Prior, origins: Array, leads: int) -> Windows:
    """`origins` are rising indices into the series. Lead 0 is the origin itself."""
    # A series ends in a period with no figure, which stands in for any beyond it.
    targets = (origins[:, None] + np.arange(leads)).clip(max=len(series.sales) - 1)
    view = Hindsight(series, layout, prior, origins)
    chance = chance_of_sales(series, layout, view.sold, origins, targets)
    effects = view.effects(targets)
    past, summary, usual_ahead = _before(series, layout, view, origins)
    lead = np.broadcast_to(np.arange(leads), targets.shape)
    around = (targets[..., None] + (-1, 0, 1)).clip(0, len(series.sales) - 1)
    future = _stack(
        np.minimum(lead / layout.horizon, 1),
        np.exp(-lead / 3),
        chance,
        _GAIN / 2 * effects.clip(-1, 1),
        _GAIN * view.same_weekday(targets),
        _GAIN * view.echoes(targets),
        series.calendar.inputs[targets],
        (series.ahead[around] - usual_ahead[:, None, None]).clip(-2, 2).reshape(*targets.shape, -1),
    )
    scale = view.scale[:, None]
    known = np.isfinite(series.sales[targets]) & (scale > 0)
    actual = np.divide(series.sales[targets], scale, out=np.zeros(targets.shape), where=known)
    return {
        "past": past,
        "summary": summary,
        "future": future,
        "baseline": (chance * np.exp(effects.sum(axis=-1).clip(-3, 3))).astype(np.float32),
        "scale": view.scale,
        "new": np.searchsorted(np.flatnonzero(np.isfinite(series.sales)), origins) == 0,
        "actual": actual.clip(0, 1e3).astype(np.float32),
        "known": known.astype(np.float32),
    }


def _before(series: Series, layout: Layout, view: Hindsight, origins: Array) -> tuple[Array, Array, Array]:
    """The TCN's input, the summary of the past, and the known-ahead channels' recent means."""
    at = origins[:, None] + np.arange(-series.clock.past, 0)
    begun, at = at >= 0, at.clip(0)
    weights = (begun / begun.sum(axis=1, keepdims=True).clip(1)).astype(np.float32)[:, None]
    ahead, after = ((weights @ channels[at])[:, 0] for channels in (series.ahead, series.after))
    after_change = (series.after[at] - after[:, None])[..., layout.after_numbers].clip(-2, 2)
    past = _stack(_GAIN * view.surprise(at), view.sold[at], np.isfinite(series.sales[at]), after_change)
    past *= begun[..., None]
    summary = _stack(
        np.log1p(view.count) / 2 - 2.5,
        view.count < 0.9 * series.clock.year,
        np.abs(past[..., 0]).mean(axis=1),
        _GAIN * view.other_levels,
        np.tanh(ahead / 2),
        np.tanh(after / 2),
    )
    return past, summary, ahead


def _stack(first: Array, *others: Array) -> Array:
    """Join on a last axis. Arrays shaped like the first are one channel each."""
    channels = [each[..., None] if each.ndim == first.ndim else each for each in (first, *others)]
    return np.concatenate(channels, axis=-1, dtype=np.float32)


def join(parts: list[Windows]) -> Windows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def take(seen: Windows, chosen: Array) -> Windows:
    return {name: values[chosen] for name, values in seen.items()}
