"""Counts over users: each place's popularity, and each category's visiting hours and revisit rate.

A user adds one vector of norm at most 1, so the same counts serve as a release and inside a silo.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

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
    """Linear interpolation of each time between the two nearest parts of the day. [times, DAYPARTS]"""
    ahead = (clock[:, None] * DAYPARTS / 24 - np.arange(DAYPARTS) + 1) % DAYPARTS - 1
    shares: Array = np.maximum(1 - np.abs(ahead), 0).astype(np.float32)
    return shares


def visit_patterns(history: History) -> Array:
    """Per visited place: share of visits by part of the day, a constant, and the revisit rate. [places, 8]"""
    visits = np.bincount(history.visit)
    pattern = np.zeros((len(visits), COLUMNS), np.float32)
    np.add.at(pattern[:, :DAYPARTS], history.visit, dayparts(history.clock) / visits[history.visit, None])
    pattern[:, TRIED] = 0.5
    pattern[:, RETURNED] = 0.5 * (1 - 1 / visits)
    return pattern


def contribution(place: Array, pattern: Array, places: Places) -> tuple[Array, Array]:
    """One user's sparse vector as (index, value), with the indices rising."""
    listed = place >= 0
    place, pattern = place[listed], pattern[listed]
    classified = places.category[place] >= 0
    category, row = np.unique(places.category[place[classified]], return_inverse=True)
    table = np.zeros((len(category), COLUMNS))
    np.add.at(table, row, pattern[classified])
    place = np.unique(place)
    share = CATEGORY_SHARE if len(category) else 0
    index = np.concatenate([place, len(places) + (category[:, None] * COLUMNS + np.arange(COLUMNS)).ravel()])
    value = np.concatenate([_scaled(np.ones(len(place)), 1 - share), _scaled(table.ravel(), share)])
    return index, value.astype(np.float32)


def _scaled(values: Array, squared_norm: float) -> Array:
    return values * math.sqrt(squared_norm / max(np.square(values).sum(), 1e-12))


def denoise(noisy: Array, deviation: float, places: Places, hint: Array | None = None) -> Array:
    """Empirical Bayes: each place's posterior mean popularity, under a prior fitted to similar places.

    Places are similar if they share a grid cell or a category. `hint` is another measure of popularity, such
    as a silo's own counts: places within a factor of two on it are similar too.
    """
    if not deviation:
        return np.maximum(noisy, 0)
    expected = np.full(len(noisy), max(noisy.mean(), deviation / np.sqrt(len(noisy))))
    # A few very popular places would otherwise dominate their neighbours' prior.
    capped = np.minimum(noisy, 4 * deviation)
    groups: list[Array] = [*reversed(places.grids), places.category + 1]
    if hint is not None:
        groups.insert(1, np.round(np.log2(hint + 0.25) + 2).astype(int))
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

    def at(self, place: Array, category: Array, own: tuple[Array, Array] | None) -> tuple[Array, Array]:
        """These places' popularity and their categories' rows, less one user's contribution."""
        popularity, categories = self.popularity[place] * (place >= 0), self.categories
        if own is not None and len(own[0]):
            index, value = own
            at = np.minimum(np.searchsorted(index, place), len(index) - 1)
            popularity = np.maximum(popularity - value[at] * (index[at] == place), 0)
            of_category = index >= len(self.popularity)
            categories = categories.copy()
            categories.reshape(-1)[index[of_category] - len(self.popularity)] -= value[of_category]
        return popularity, np.maximum(categories[category], 0)


def lifts(rows: Array, average: Array, smoothing: float, clock: Array) -> tuple[Array, Array]:
    """Each row's lift over the average: in visits at these times [times, rows], and in revisits [rows]."""
    rows = rows + np.float32(smoothing) * average
    rows = rows / rows[:, :DAYPARTS].sum(1, keepdims=True) / average
    return dayparts(clock) @ rows[:, :DAYPARTS].T, rows[:, RETURNED]
