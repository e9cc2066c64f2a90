"""Counts over users: how popular each place is, and when and how faithfully each category is visited.

A user adds one vector of length at most 1, so the same counts serve as a release and inside a silo.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedkg.tasks.poi.common.history import Array, History
from fedkg.tasks.poi.common.places import Places

DAYPARTS = 6
# Per category: visits in each part of the day, places tried, and places returned to.
TRIED, RETURNED, COLUMNS = DAYPARTS, DAYPARTS + 1, DAYPARTS + 2
CATEGORY_SHARE = 0.3
# The variance that chance alone gives one cell of a category's row, for each unit of its popularity.
CHANCE_PER_POPULARITY = 0.01


def size(places: Places) -> int:
    return len(places) + places.categories * COLUMNS


def dayparts(clock: Array) -> Array:
    """[times, DAYPARTS]: each time is shared between the two nearest parts of the day."""
    ahead = (clock[:, None] * DAYPARTS / 24 - np.arange(DAYPARTS) + 1) % DAYPARTS - 1
    shares: Array = np.maximum(1 - np.abs(ahead), 0).astype(np.float32)
    return shares


def manners(history: History) -> Array:
    """For each distinct place, the user's row in the table of its category."""
    visits = np.bincount(history.visit)
    manner = np.zeros((len(visits), COLUMNS), np.float32)
    np.add.at(manner[:, :DAYPARTS], history.visit, dayparts(history.clock) / visits[history.visit, None])
    manner[:, TRIED] = 0.5
    manner[:, RETURNED] = 0.5 * (1 - 1 / visits)
    return manner


def contribution(place: Array, manner: Array, places: Places) -> tuple[Array, Array]:
    """One user's (index, value), with the indices rising."""
    listed = place >= 0
    place, manner = place[listed], manner[listed]
    classified = places.category[place] >= 0
    category, row = np.unique(places.category[place[classified]], return_inverse=True)
    table = np.zeros((len(category), COLUMNS))
    np.add.at(table, row, manner[classified])
    place = np.unique(place)
    share = CATEGORY_SHARE if len(category) else 0
    index = np.concatenate([place, len(places) + (category[:, None] * COLUMNS + np.arange(COLUMNS)).ravel()])
    value = np.concatenate([_scaled(np.ones(len(place)), 1 - share), _scaled(table.ravel(), share)])
    return index, value.astype(np.float32)


def _scaled(values: Array, square: float) -> Array:
    return values * math.sqrt(square / max(np.square(values).sum(), 1e-12))


def denoise(noisy: Array, deviation: float, places: Places, hint: Array | None = None) -> Array:
    """The expected popularity of each place, given its noisy count and those of places like it.

    Places are alike if they share a cell, a category or, within a factor of two, a `hint`.
    """
    if not deviation:
        return np.maximum(noisy, 0)
    expected = np.full(len(noisy), max(noisy.mean(), deviation / np.sqrt(len(noisy))))
    # Very popular places speak for themselves, and say little about their neighbours.
    capped = np.minimum(noisy, 4 * deviation)
    groups: list[Array] = [*reversed(places.grids), places.category + 1]
    if hint is not None:
        groups.insert(1, np.round(np.log2(hint + 0.25) + 2).astype(int))
    for group in groups:
        group = group[: len(noisy)]
        mass, total = np.bincount(group, expected), np.bincount(group, capped)
        spread = np.bincount(group, deviation**2 + 2 * np.square(expected))
        prior = np.square(mass) * 0.5
        # The group's observed mass over its expected mass, shrunk towards 1 as far as noise explains it.
        ratio = 1 + (total / np.maximum(mass, 1e-9) - 1) * prior / (prior + spread + 1e-9)
        expected = expected * np.maximum(ratio, 0.2)[group]
    return _posterior_mean(noisy, deviation, expected)


def discounted(table: Array, deviation: float, popularity: Array, places: Places) -> Array:
    """Noisy category rows, scaled down to as many exact counts as would be equally reliable.

    `popularity` tells how large each row is much better than the row itself does.
    """
    rows = table.reshape(-1, COLUMNS)
    mass = np.bincount(places.category[: len(popularity)] + 1, popularity, len(rows) + 1)[1 : len(rows) + 1]
    chance = CHANCE_PER_POPULARITY * mass
    scaled: Array = rows * (chance / (chance + deviation**2 + 1e-9))[:, None]
    return scaled.ravel()


def _posterior_mean(noisy: Array, deviation: float, expected: Array) -> Array:
    """Under a log-normal prior with this mean, since popularity has a long tail."""
    spread = 1.1
    weight, total = np.zeros_like(expected), np.zeros_like(expected)
    for z in np.linspace(-2, 6, 25):
        value = expected * np.exp(spread * z - spread**2 / 2)
        likelihood = np.exp(-0.5 * (z * z + np.square((noisy - value) / deviation)))
        weight += likelihood
        total += likelihood * value
    # Far above the noise the grid is coarse, and the count needs no help.
    clear = np.clip(noisy / deviation - 4, 0, 1)
    return clear * (noisy - deviation / 2) + (1 - clear) * (total + 1e-30 * expected) / (weight + 1e-30)


@dataclass(frozen=True)
class Profile:
    """The best estimate of the counts that one side has."""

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
            tabled = index >= len(self.popularity)
            categories = categories.copy()
            categories.reshape(-1)[index[tabled] - len(self.popularity)] -= value[tabled]
        return popularity, np.maximum(categories[category], 0)


def lifts(rows: Array, average: Array, smoothing: float, clock: Array) -> tuple[Array, Array]:
    """How much more than average each row is visited at these times [times, rows], and returned to."""
    rows = rows + np.float32(smoothing) * average
    rows = rows / rows[:, :DAYPARTS].sum(1, keepdims=True) / average
    return dayparts(clock) @ rows[:, :DAYPARTS].T, rows[:, RETURNED]
