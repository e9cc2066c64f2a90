"""A series' profile: how the calendar and the known-ahead columns have moved its sales so far.

It is a ridge regression of log sales, on the periods that had sales. Both sides have their trailing mean
taken off, so a drifting level does no harm, and a fit at some origin reads nothing from that origin on.
"""

from dataclasses import dataclass

import numpy as np

from fedkg.tasks.sales.common.calendar import Array, Term, one_hot
from fedkg.tasks.sales.common.series import Layout, Series

PARTS = ("week", "month", "year", "columns")
_HALF_LIFE_YEARS = 2
# Terms with at least this spread are few, and explain most of what can be explained.
_MAIN_SPREAD = 0.3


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
class Prior:
    """What a profile starts from. It covers the shared terms, which come first; the rest start from zero."""

    mean: Array
    spread: float = 1.0
    """A factor on those terms' spread: small where the consortium's series are much alike."""


NO_PRIOR = Prior(np.zeros(0, np.float32))


@dataclass(frozen=True)
class Design:
    columns: Array
    """[periods, terms]: the calendar's terms, then each known-ahead channel's in turn."""
    spread: Array
    part: Array
    """Each term's index in PARTS."""


def design(series: Series, layout: Layout) -> Design:
    dates = series.calendar
    terms = list(dates.terms)
    weekday = one_hot(dates.weekday, 7)
    # People buy before and after a closed day or a promotion, too.
    around = (np.arange(len(series.sales))[:, None] + (0, -1, 1, -2, 2, -3, 3)).clip(0, len(series.sales) - 1)
    for values, is_number in zip(series.ahead.T, layout.ahead_numbers, strict=True):
        terms += [
            Term("columns", 0.35 if is_number else 0.2, values[:, None]),
            Term("columns", 0.1, values[around[:, 1:3]]),
        ]
        if is_number and series.clock.week > 1:
            change = values - trailing_mean(values, series.clock.year // 4)
            terms += [
                Term("columns", 0.045, values[around[:, 3:]]),
                Term("columns", 0.09, weekday * change[:, None]),
            ]
    widths = [term.columns.shape[1] for term in terms]
    return Design(
        np.hstack([term.columns for term in terms], dtype=np.float32),
        np.repeat([term.spread for term in terms], widths),
        np.repeat([PARTS.index(term.part) for term in terms], widths),
    )


class Profile:
    def __init__(self, series: Series, layout: Layout, prior: Prior) -> None:
        self.design = design(series, layout)
        self.sold = selling(series)
        self._half_life = _HALF_LIFE_YEARS * series.clock.year
        self._mean = np.zeros(len(self.design.spread), np.float32)
        self._mean[: len(prior.mean)] = prior.mean
        spread = self.design.spread.copy()
        spread[: len(prior.mean)] *= prior.spread
        columns = self.design.columns[self.sold]
        # A term that never varies would keep its prior anyway, so it is left out of the sums.
        self._varied = np.flatnonzero((columns != columns[:1]).any(axis=0))
        self._precision = spread[self._varied] ** -2.0
        self._main = np.flatnonzero(self.design.spread[self._varied] >= _MAIN_SPREAD)
        logs = np.log(series.sales[self.sold]) - columns @ self._mean
        rows = np.c_[columns[:, self._varied], logs]
        self._changes = rows - trailing_mean(rows, series.clock.month * 3 // 2)
        self._changes[:, -1] = self._changes[:, -1].clip(-1, 1)

    def fit(self, origins: Array) -> tuple[Array, Array]:
        """[origins, terms] effects and [origins, sold periods] residuals. `origins` must rise."""
        moments = np.zeros((len(self._varied) + 1,) * 2)
        found = np.zeros((len(origins), len(self._varied)))
        weight, done, then = 0.0, 0, 0
        for i, (origin, count) in enumerate(zip(origins, np.searchsorted(self.sold, origins), strict=True)):
            rows = self._changes[done:count]
            fading = 0.5 ** ((origin - self.sold[done:count]) / self._half_life)
            kept = 0.5 ** ((origin - then) / self._half_life)
            moments = kept * moments + (rows.T * fading) @ rows
            weight, done, then = kept * weight + fading.sum(), count, origin
            found[i] = self._solve(moments, weight)
        effects = np.tile(self._mean, (len(origins), 1))
        effects[:, self._varied] += found
        return effects, self._changes[:, -1] - found @ self._changes[:, :-1].T

    def _solve(self, moments: Array, weight: float) -> Array:
        """The noisier the series, the stronger the ridge. A first fit of the main terms finds the noise."""
        gram, cross, total, main = moments[:-1, :-1], moments[:-1, -1], moments[-1, -1], self._main

        def ridge(squares: float) -> Array:
            return np.asarray(((squares + 0.02) / (weight + 1) + 1e-4) * self._precision)

        rough = np.linalg.solve(gram[main][:, main] + np.diag(ridge(total)[main]), cross[main])
        return np.linalg.solve(gram + np.diag(ridge(total - rough @ cross[main])), cross)
