"""What a network sees of one series from some origins: its past before each, and the periods from it on.

Every window is scaled by its own history alone. Sales, and the columns known only afterwards, are read
strictly before the origin; `actual` is the one exception, and is never an input.
"""

from typing import TypeAlias

import numpy as np

from fedkg.tasks.sales.periods import P, Array, one_hot
from fedkg.tasks.sales.profile import PARTS, Profile, trailing_mean
from fedkg.tasks.sales.series import Layout, Series

Windows: TypeAlias = dict[str, Array]
"""With the window on axis 0:

past [past, channels], summary [channels], future [leads, channels]: the network's inputs
baseline [leads]: the forecast before the network's factor, in units of `scale`
scale: the series' usual sales at the origin, or 0 if it has sold nothing yet
new: whether there is no figure at all before the origin
actual, known [leads]: sales in units of `scale`, and 1 where there is a figure to learn from
"""

# A profile costs far more than a window, so neighbouring origins beyond so many share one.
_FITS = 12
# Log ratios are mostly within 0.2; this brings them to the size of the other inputs.
GAIN = 4.0


def windows(series: Series, layout: Layout, prior: Array, origins: Array, leads: int) -> Windows:
    """`origins` are rising indices into the series. Lead 0 is the origin itself."""
    clock, length = series.clock, len(series.sales)
    targets = origins[:, None] + np.arange(leads)
    inside, targets = targets < length, targets.clip(max=length - 1)
    view = _View(series, layout, prior, origins)
    chance = _chance_of_sales(series, view.sold, origins, targets)
    for channel, on in layout.closures:
        chance[(series.ahead[targets, channel] > 0.5) == on] = 0
    parts = view.parts[:, view.fit, targets]
    effect = parts.sum(axis=0)
    level, levels, recent = view.levels()
    scale = level * np.exp(recent.sum(axis=0))
    size = (effect - recent.sum(axis=0)[:, None]).clip(-3, 3)

    before = origins[:, None] + np.arange(-clock.past, 0)
    begun, before = before >= 0, before.clip(0)
    residual = view.ratio(before, level) * begun
    ahead, after = (_mean_over(c[before], begun) for c in (series.ahead, series.after))
    after_change = series.after[:, layout.after_numbers][before] - after[:, None, layout.after_numbers]
    past = _stack(
        GAIN * residual,
        view.sold[before] & begun,
        np.isfinite(series.sales[before]) & begun,
        after_change.clip(-2, 2) * begun[..., None],
    )
    count = np.searchsorted(view.profile.sold, origins)
    summary = _stack(
        np.log1p(count.clip(max=P.get("cmax", 9999))) / 2 - 2.5,
        count < clock.year * 0.9,
        GAIN * np.abs(residual).mean(axis=1),
        GAIN * levels,
        np.tanh(ahead / 2) * P.get("am", 1),
        np.tanh(after / 2),
    )
    lead = np.broadcast_to(np.arange(leads), targets.shape)
    around = (
        targets[..., None] + np.arange(-2, 3) if P.get("wide") else targets[..., None] + np.arange(-1, 2)
    ).clip(0, length - 1)
    future = _stack(
        np.minimum(lead / layout.horizon, 1),
        np.exp(-lead / 3),
        chance,
        GAIN / 2 * np.moveaxis(parts - recent[..., None], 0, -1).clip(-1, 1),
        GAIN * view.same_weekday(targets),
        GAIN * view.echoes(targets),
        series.calendar.inputs[targets],
        (series.ahead[around] - ahead[:, None, None]).clip(-2, 2).reshape(*targets.shape, -1),
    )
    known = inside & np.isfinite(series.sales[targets]) & (scale[:, None] > 0)
    actual = np.where(known, series.sales[targets], 0) / np.where(scale > 0, scale, 1)[:, None]
    floats = {"baseline": chance * np.exp(size), "actual": actual.clip(0, 1e3), "known": known}
    inputs = {"past": past, "summary": summary, "future": future, "scale": scale}
    inputs["new"] = np.searchsorted(np.flatnonzero(np.isfinite(series.sales)), origins) == 0
    return inputs | {name: values.astype(np.float32) for name, values in floats.items()}


def _stack(first: Array, *others: Array) -> Array:
    """Join on a last axis. Arrays shaped like the first are one channel each."""
    channels = [a[..., None] if a.ndim == first.ndim else a for a in (first, *others)]
    return np.concatenate(channels, axis=-1, dtype=np.float32)


def _mean_over(values: Array, mask: Array) -> Array:
    weights = (mask / np.maximum(mask.sum(axis=1, keepdims=True), 1)).astype(np.float32)
    return np.asarray((weights[:, None] @ values)[:, 0])


class _View:
    """The series as each origin sees it, through the latest profile fitted no later than that origin."""

    def __init__(self, series: Series, layout: Layout, prior: Array, origins: Array) -> None:
        self.series, self.origins, self.clock = series, origins[:, None], series.clock
        self.profile = Profile(series, layout, prior)
        each = min(-(-len(origins) // _FITS), 8)
        self.fit = np.arange(len(origins))[:, None] // each
        effects, residuals = self.profile.fit(origins[::each])
        design = self.profile.design
        by_part = one_hot(design.part, len(PARTS)).T[:, None] * effects
        self.parts = (by_part.reshape(-1, len(design.part)) @ design.columns.T).reshape(
            len(PARTS), len(effects), -1
        )
        self.effect = self.parts.sum(axis=0).clip(-30, 30)
        self.sold = np.zeros(len(series.sales), bool)
        self.sold[self.profile.sold] = True
        self.sales = np.where(self.sold, series.sales, 1)
        self.residuals = np.zeros(self.effect.shape, np.float32)
        self.residuals[:, self.profile.sold] = residuals.clip(-1, 1)

    def levels(self) -> tuple[Array, Array, Array]:
        """The level of sales net of the profile; other levels' log ratios to it; each part's recent mean."""
        sold = np.r_[0, self.profile.sold]
        back = np.arange(self.clock.year)
        place = np.searchsorted(sold[1:], self.origins) - back
        there, at = place > 0, sold[place.clip(0)]
        half_lives = self.clock.month * np.array([P["hl"], 1 / 28, 1 / 8, 1 / 4, 1, 2, 5, 50])
        fading = 0.5 ** (back[:, None] / half_lives)
        weight = there @ fading + 1e-30
        net = self.sales[at] / np.exp(self.effect[self.fit, at]) * there
        levels = net @ fading / weight
        ratios = np.log((levels[:, 1:] + 1e-30) / (levels[:, :1] + 1e-30)).clip(-1, 1)
        near = slice(self.clock.month)
        recent = (self.parts[:, self.fit, at[:, near]] * there[:, near]).sum(axis=2)
        return levels[:, 0], ratios, recent / there[:, near].sum(axis=1).clip(1)

    def ratio(self, at: Array, level: Array) -> Array:
        """Log sales over what the profile and `level` expect, or 0 without sales."""
        logs = np.log(self.sales[at] / (level[:, None] + 1e-30)) - self.effect[self.fit, at]
        return np.asarray(logs.clip(-1, 1) * self.sold[at])

    def _mean_residual(self, at: Array, weights: Array) -> Array:
        """Over the last axis of [origins, ...] places, shrunk towards zero where few are in the past."""
        shape = (-1,) + (1,) * (at.ndim - 1)
        usable = (at >= 0) & (at < self.origins.reshape(shape))
        at = at * usable
        usable &= self.sold[at]
        residuals = self.residuals.ravel()[at + self.fit.reshape(shape) * len(self.sold)]
        return np.asarray((residuals * usable) @ weights / (usable @ weights + 0.5))

    def same_weekday(self, targets: Array) -> Array:
        week = self.clock.week
        last = self.origins - week + np.arange(week)
        means = self._mean_residual(last[..., None] - week * np.arange(12), 0.8 ** np.arange(12))
        return np.take_along_axis(means, (targets - self.origins) % week, axis=1)

    def echoes(self, targets: Array) -> Array:
        places = self.series.calendar.echoes[targets]
        return self._mean_residual(places, 0.8 ** np.arange(places.shape[-1]))


def _chance_of_sales(series: Series, sold: Array, origins: Array, targets: Array) -> Array:
    """Split the past year by whichever best tells the periods with sales: a column, or the weekday.

    This finds `open`, closed Sundays and the rate of an intermittent series without being told of any.
    """
    clock, seen = series.clock, np.isfinite(series.sales)
    if sold[seen].all():
        return np.ones(targets.shape)
    keys = np.c_[series.ahead > 0.5, series.calendar.weekday]
    groups = one_hot(keys, 2)[:, :-1].reshape(len(keys), -1), one_hot(keys[:, -1], clock.week)
    member = np.hstack(groups)
    first = np.arange(0, groups[0].shape[1] + 1, 2)
    age = origins[:, None] - np.arange(len(seen))
    in_year = ((age > 0) & (age <= clock.year + clock.week) & seen).astype(np.float32)
    counts, hits = in_year @ member, (in_year * sold) @ member
    total = in_year.sum(axis=1, keepdims=True)
    rate = (in_year @ sold[:, None] + 1e-3) / (total + 1e-3)
    errors = np.add.reduceat(hits * (counts - hits) / counts.clip(1), first, axis=1)
    # A column wins a tie with the weekday, since it also knows of holidays.
    best = (errors + 1e-3 * np.arange(len(first))).argmin(axis=1)[:, None]
    unexplained = np.take_along_axis(errors, best, axis=1) / (total * rate * (1 - rate) + 1e-6)
    doubt = 8 * unexplained**2 + 1e-6
    rates = (hits + doubt * rate) / (counts + doubt)

    def expected(at: Array) -> Array:
        return np.take_along_axis(rates, first[best] + keys[at, best], axis=1)

    recent = origins[:, None] - 1 - np.arange(clock.month)
    counted = seen[recent.clip(0)] & (recent >= 0)
    lately = [
        (values * counted).sum(axis=1, keepdims=True) + 2
        for values in (sold[recent.clip(0)], expected(recent.clip(0)))
    ]
    chance = np.minimum(expected(targets) * lately[0] / lately[1], 1)
    return np.where(chance < 1e-3, 0, chance)


def join(parts: list[Windows]) -> Windows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def take(seen: Windows, chosen: Array) -> Windows:
    return {name: values[chosen] for name, values in seen.items()}
