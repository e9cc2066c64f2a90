"""A series' profile: how the calendar and the known-ahead columns have moved its sales so far.

It is a ridge regression of log sales, on the periods that had sales. Both sides have their trailing mean
taken off, so a drifting level does no harm, and a fit at some origin reads nothing from that origin on.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedkg.tasks.sales.periods import P, Array, one_hot
from fedkg.tasks.sales.series import Layout, Series

PARTS = ("week", "month", "year", "columns")


def trailing_mean(values: Array, count: int) -> Array:
    """The mean of up to `count` earlier rows. The first row has none, and gets itself."""
    sums = np.cumsum(values, axis=0)
    sums[count:] -= sums[:-count].copy()
    counts = np.minimum(np.arange(1, len(values)), count).astype(values.dtype)
    return np.concatenate([values[:1], (sums[:-1].T / counts).T])


def selling(series: Series) -> Array:
    """The periods with sales. A trickle, as on a day when a shop was shut, counts as none."""
    positive = np.flatnonzero(series.sales > 0)
    logs = np.log(series.sales[positive])
    return np.asarray(positive[logs > trailing_mean(logs, series.clock.month) - 3])


@dataclass(frozen=True)
class Design:
    columns: Array
    """[periods, terms]: the calendar's terms, then each known-ahead channel's in turn."""
    spread: Array
    """How far each term's effect is expected to lie from the prior."""
    part: Array
    """Each term's index in PARTS."""


def design(series: Series, layout: Layout) -> Design:
    dates, ahead = series.calendar, series.ahead
    around = np.stack([ahead, np.r_[ahead[:1], ahead[:-1]], np.r_[ahead[1:], ahead[-1:]]], axis=2)
    weekday = one_hot(dates.weekday, 7)
    terms = list(dates.terms)
    for channel, is_number in enumerate(layout.ahead_numbers):
        terms.append(("columns", P["col"] if is_number else P["txt"], around[:, channel, :1]))
        terms.append(("columns", P["nb"], around[:, channel, 1:]))
        if is_number and series.clock.week > 1:
            change = ahead[:, channel] - trailing_mean(ahead[:, channel], 91)
            terms.append(("columns", P["inter"], weekday * change[:, None]))
    widths = [columns.shape[1] for _, _, columns in terms]
    return Design(
        np.hstack([columns for _, _, columns in terms], dtype=np.float32),
        np.repeat([spread for _, spread, _ in terms], widths),
        np.repeat([PARTS.index(part) for part, _, _ in terms], widths),
    )


class Profile:
    def __init__(self, series: Series, layout: Layout, prior: Array) -> None:
        """`prior` is the consortium's mean effect of each shared term. Other terms start from zero."""
        self.clock = series.clock
        self.design = design(series, layout)
        self.prior = np.zeros(len(self.design.spread), np.float32)
        self.prior[: len(prior)] = prior
        self.sold = selling(series)
        self.logs = np.log(series.sales[self.sold])

    @cached_property
    def _changes(self) -> tuple[Array, Array, Array]:
        """The terms that ever vary; their changes; and the changes in log sales that the prior leaves."""
        columns = self.design.columns[self.sold]
        varied = np.flatnonzero((columns != columns[:1]).any(axis=0))
        logs = self.logs - columns @ self.prior
        columns = columns[:, varied] - columns[:1, varied]
        span = int(P["hp"] * self.clock.month)
        return (
            varied,
            columns - trailing_mean(columns, span),
            (logs - trailing_mean(logs, span)).clip(-P["clip"], P["clip"]),
        )

    def fit(self, origins: Array) -> tuple[Array, Array]:
        """[origins, terms] effects and [origins, sold periods] residuals. `origins` must rise."""
        varied, columns, logs = self._changes
        rows = np.c_[columns, logs]
        precision = (self.design.spread[varied] * P["tight"]) ** -2.0
        half_life = P["forget"] * self.clock.year
        moments = np.zeros((len(varied) + 1,) * 2)
        effects = np.zeros((len(origins), len(varied)))
        weight, done, then = 0.0, 0, 0
        for i, (origin, count) in enumerate(zip(origins, np.searchsorted(self.sold, origins), strict=True)):
            fading = 0.5 ** ((origin - self.sold[done:count]) / half_life)
            kept = 0.5 ** ((origin - then) / half_life)
            moments = kept * moments + (rows[done:count].T * fading) @ rows[done:count]
            weight, done, then = kept * weight + fading.sum(), count, origin
            gram, cross, total = moments[:-1, :-1], moments[:-1, -1], moments[-1, -1]
            noise = (total / 4 + 0.02) / (weight + 1) + 1e-4
            if P["two"]:
                first = np.linalg.solve(gram + np.diag(noise * precision), cross)
                noise = (total - first @ cross + 0.02) / (weight + 1) + 1e-4
            effects[i] = np.linalg.solve(gram + np.diag(P["noise"] * noise * precision), cross)
        whole = np.tile(self.prior, (len(origins), 1))
        whole[:, varied] += effects
        return whole, logs - effects @ columns.T
