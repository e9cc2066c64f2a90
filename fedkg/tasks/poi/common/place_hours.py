"""Popular places' visits by part of the day: a second pass over users, after the counts.

Only a place whose count stands clear of the noise can have hours that do, so users spend their whole
norm on such places.
"""

import numpy as np

from fedkg.tasks.poi.common.history import Array, History
from fedkg.tasks.poi.common.statistics import DAYPARTS, summed, visit_patterns

MAX_PLACES = 2048
SIZE = MAX_PLACES * DAYPARTS
# All of these are tuned.
_CLEAR = 5.0
"""In deviations of the counts' noise."""
_MIN_PLACES = 64
_MIN_SQUARED_NORM = 0.5
_MASS_PER_POPULARITY = 0.3
"""About what one part of the day holds, for each unit of the place's popularity."""


def popular_places(popularity: Array, deviation: float) -> Array:
    """The places that have hours, in rising order."""
    best = np.argsort(-popularity, kind="stable")[:MAX_PLACES]
    return np.sort(best[(popularity[best] > _CLEAR * deviation) | (np.arange(len(best)) < _MIN_PLACES)])


def position_in(popular: Array, place: Array) -> Array:
    """Each place's row, or one beyond the last."""
    at = np.searchsorted(popular, place)
    return np.where(np.append(popular, -2)[at] == place, at, len(popular))


def table_of(user: Array, place: Array, pattern: Array, popular: Array) -> tuple[Array, Array]:
    """From users' `visit_patterns`: the rows that they add to, and what. Each user's norm is at most 1."""
    row = position_in(popular, place)
    user, shares, row = user[kept := row < len(popular)], pattern[kept, :DAYPARTS], row[kept]
    pairs, which = np.unique(user.astype(np.int64) * MAX_PLACES + row, return_inverse=True)
    shares, (user, row) = summed(which, shares, len(pairs)), np.divmod(pairs, MAX_PLACES)
    squares = np.maximum(np.bincount(user, np.square(shares).sum(1)), _MIN_SQUARED_NORM)
    return row, shares / np.sqrt(squares)[user, None]


def contribution(history: History, popular: Array) -> tuple[Array, Array]:
    """One user's sparse vector as (index, value)."""
    place = history.place[0]
    row, shares = table_of(np.zeros_like(place), place, visit_patterns(history), popular)
    return (row[:, None] * DAYPARTS + np.arange(DAYPARTS)).ravel(), shares.ravel().astype(np.float32)


def discounted(noisy: Array, deviation: float, popularity: Array) -> Array:
    """Shrinks noisy rows to the size of exact counts that would be equally reliable."""
    mass = _MASS_PER_POPULARITY * popularity[:, None]
    rows: Array = np.maximum(noisy, 0) * mass / (mass + deviation**2 + 1e-9)
    return rows
