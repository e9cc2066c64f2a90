"""Counts over users: each place's popularity, and each category's visiting hours and revisit rate.

A user adds one vector of norm at most 1, so the same counts serve as a release and inside a silo.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedkg.tasks.poi.common.history import Array, History
from fedkg.tasks.poi.common.places import Places

DAYPARTS = 6
# A category's columns: visits in each part of the day, distinct places visited, and their revisit rates.
TRIED, RETURNED, COLUMNS = DAYPARTS, DAYPARTS + 1, DAYPARTS + 2
CATEGORY_SHARE = 0.3  # Of a user's squared norm. Tuned.
# Tuned: the sampling variance of one cell in a category's row, per unit of the category's popularity.
SAMPLING_VARIANCE = 0.01


def size(places: Places) -> int:
    """The length of the vector of counts: one entry for each place, then one row for each category."""
    return len(places) + places.categories * COLUMNS


def dayparts(clock: Array) -> Array:
    """Linear interpolation of each time between the two nearest parts of the day. [..., DAYPARTS]"""
    part = ((clock / 24 - np.floor(clock / 24)) * DAYPARTS).astype(np.float32)
    apart = np.abs(part[..., None] - np.arange(DAYPARTS, dtype=np.float32))
    shares: Array = np.maximum(1 - np.minimum(apart, DAYPARTS - apart), 0)
    return shares


def visit_patterns(history: History) -> Array:
    """Per visited place: share of visits by part of the day, a constant, and the revisit rate.

    [places, 8], for one user's places after another's, without padding.
    """
    user, row = np.nonzero(np.arange(history.visit.shape[1]) < history.length[:, None])
    places = np.count_nonzero(history.real, axis=1)
    visit = (np.cumsum(places) - places)[user] + history.visit[user, row]
    visits = np.bincount(visit)
    pattern = np.empty((len(visits), COLUMNS), np.float32)
    pattern[:, :DAYPARTS] = summed(visit, dayparts(history.clock[user, row]), len(visits)) / visits[:, None]
    pattern[:, TRIED] = 0.5
    pattern[:, RETURNED] = 0.5 * (1 - 1 / visits)
    return pattern


def summed(group: Array, rows: Array, groups: int) -> Array:
    """The sum of each group's rows. [groups, columns]"""
    columns = rows.shape[1]
    cells = (group[:, None] * columns + np.arange(columns)).ravel()
    return np.bincount(cells, rows.ravel(), groups * columns).reshape(groups, columns)


class ByUser(NamedTuple):
    """A sparse table with an entry for some pairs of a user and an index below `size`."""

    keys: Array
    """Rising. Each is `user * size + index`."""
    values: Array
    size: int

    def at(self, index: Array) -> Array:
        """Each user's entries, or zeros, at their row of `index`. The index -1 has none."""
        found = np.zeros((*index.shape, *self.values.shape[1:]), np.float32)
        if len(self.keys):
            wanted = index + self.size * np.arange(len(index))[:, None]
            at = np.minimum(np.searchsorted(self.keys, wanted), len(self.keys) - 1)
            present = (self.keys[at] == wanted) & (index >= 0)
            found[present] = self.values[at[present]]
        return found

    def regrouped(self, group: Array) -> "ByUser":
        """Each user's values summed by their indices' group. There are no more groups than indices."""
        user, index = np.divmod(self.keys, self.size)
        keys, which = np.unique(user * self.size + group[index], return_inverse=True)
        return ByUser(keys, np.bincount(which, self.values), self.size)


class Contributions(NamedTuple):
    """What each of some users adds to the places' popularity and to the categories' rows."""

    places: ByUser
    categories: ByUser

    @classmethod
    def of(cls, user: Array, place: Array, pattern: Array, places: Places) -> Self:
        """From the users' `visit_patterns`."""
        listed, kinds = place >= 0, max(places.categories, 1)
        user, place, pattern = user[listed].astype(np.int64), place[listed], pattern[listed]
        classified = places.category[place] >= 0
        kind, row = np.unique((user * kinds + places.category[place])[classified], return_inverse=True)
        table = summed(row, pattern[classified], len(kind))
        squares = np.bincount(kind // kinds, np.square(table).sum(1), user.max(initial=0) + 1)
        table = table * np.sqrt(CATEGORY_SHARE / np.maximum(squares, 1e-12))[kind // kinds, None]
        visited = np.unique(user * len(places) + place)
        visitor = visited // len(places)
        weight = np.sqrt((1 - CATEGORY_SHARE * (squares[visitor] > 0)) / np.bincount(visitor)[visitor])
        return cls(ByUser(visited, weight, len(places)), ByUser(kind, table, kinds))

    def entries(self) -> tuple[Array, Array]:
        """Every user's sparse vector as (index, value). One user's indices rise."""
        places, categories = self
        cells = places.size + (categories.keys % categories.size)[:, None] * COLUMNS + np.arange(COLUMNS)
        index = np.concatenate([places.keys % places.size, cells.ravel()])
        return index, np.concatenate([places.values, categories.values.ravel()]).astype(np.float32)


def contribution(history: History, places: Places) -> tuple[Array, Array]:
    """One user's sparse vector as (index, value)."""
    place = history.place[0]
    return Contributions.of(np.zeros_like(place), place, visit_patterns(history), places).entries()


def denoise(noisy: Array, deviation: float, places: Places) -> Array:
    """Empirical Bayes: each place's posterior mean popularity, under a prior fitted to similar places.

    Places are similar if they share a grid cell or a category.
    """
    if not deviation:
        return np.maximum(noisy, 0)
    expected = np.full(len(noisy), max(noisy.mean(), deviation / np.sqrt(len(noisy))))
    # A few very popular places would otherwise dominate their neighbours' prior.
    capped = np.minimum(noisy, 4 * deviation)
    groups: list[Array] = [*reversed(places.grids), places.category + 1]
    for group in groups:
        group = group[: len(noisy)]
        mass, total = np.bincount(group, expected), np.bincount(group, capped)
        variance = np.bincount(group, deviation**2 + 2 * np.square(expected))
        prior_variance = np.square(mass) * 0.5
        # The group's observed mass over its expected mass, shrunk towards 1 as far as noise explains it.
        ratio = 1 + (total / np.maximum(mass, 1e-9) - 1) * prior_variance / (prior_variance + variance + 1e-9)
        expected = expected * np.maximum(ratio, 0.2)[group]
    return _posterior_mean(noisy, deviation, expected)


def discounted(table: Array, deviation: float, popularity: Array, places: Places) -> Array:
    """Shrinks each noisy category row to its effective sample size: that of equally reliable exact counts.

    A row's true size is estimated from `popularity`, which is far less noisy than the row.
    """
    rows = table.reshape(-1, COLUMNS)
    mass = np.bincount(places.category[: len(popularity)] + 1, popularity, len(rows) + 1)[1 : len(rows) + 1]
    variance = SAMPLING_VARIANCE * mass
    scaled: Array = rows * (variance / (variance + deviation**2 + 1e-9))[:, None]
    return scaled.ravel()


def _posterior_mean(noisy: Array, deviation: float, expected: Array) -> Array:
    """By quadrature, under a log-normal prior with mean `expected`, since popularity has a long tail."""
    sigma = 1.1  # Tuned.
    weight, total = np.zeros_like(expected), np.zeros_like(expected)
    for z in np.linspace(-2, 6, 25):
        value = expected * np.exp(sigma * z - sigma**2 / 2)
        likelihood = np.exp(-0.5 * (z * z + np.square((noisy - value) / deviation)))
        weight += likelihood
        total += likelihood * value
    # Far above the noise the quadrature is too coarse, and the count itself is accurate.
    clear = np.clip(noisy / deviation - 4, 0, 1)
    return clear * (noisy - deviation / 2) + (1 - clear) * (total + 1e-30 * expected) / (weight + 1e-30)


@dataclass(frozen=True)
class PlaceCounts:
    """Estimated counts: the denoised releases, to which the personal track adds the silo's exact counts."""

    popularity: Array
    categories: Array
    """[categories + 1, COLUMNS]. The last row is for places with no category, and holds zeros."""

    @classmethod
    def of(cls, counts: Array, places: Places) -> Self:
        popularity, table = np.split(counts.astype(np.float32), [len(places)])
        return cls(popularity, np.pad(np.maximum(table, 0).reshape(-1, COLUMNS), ((0, 1), (0, 0))))

    @cached_property
    def average(self) -> Array:
        """The average category's row, scaled to one visit."""
        total = self.categories.sum(0) + np.array([1 / DAYPARTS] * DAYPARTS + [0.5, 0.1], np.float32)
        average: Array = total / total[:DAYPARTS].sum()
        return average

    def popularity_at(self, place: Array, own: Contributions | None) -> Array:
        """For each user's row of places, less that user's contribution."""
        popularity: Array = self.popularity[place] * (place >= 0)
        return popularity if own is None else np.maximum(popularity - own.places.at(place), 0)

    def categories_at(self, category: Array, own: Contributions | None) -> Array:
        """For each user's row of categories, less that user's contribution."""
        rows = self.categories.take(category, 0)
        return rows if own is None else np.maximum(rows - own.categories.at(category), 0)


def lifts(rows: Array, average: Array, smoothing: float, clock: Array) -> tuple[Array, Array]:
    """Each row's lift over the average: in visits at these times [users, times, rows], and in revisits."""
    rows = np.ascontiguousarray(rows.mT) + (np.float32(smoothing) * average)[:, None]
    rows /= rows[:, :DAYPARTS].sum(1, keepdims=True) * average[:, None]
    return dayparts(clock) @ rows[:, :DAYPARTS], rows[:, RETURNED]
