"""Places' profiles: the mean context of first visits to each, such as their hour and the gap before them.

A query scores a place by Gaussian naive Bayes on that context. Profiles are a second pass over users, after
the counts. Only a place whose count stands clear of the noise can have a profile that does, so users spend
their whole norm on such places.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedkg.task.stage import State
from fedkg.tasks.poi.common.history import Array, History, along
from fedkg.tasks.poi.common.state_keys import DEVIATION, POPULARITY, PROFILES, PROFILES_DEVIATION
from fedkg.tasks.poi.common.statistics import ByUser
from fedkg.tasks.poi.common.user_features import F32, SATURDAY, on_circle, weekday_of

HOUR, WEEKEND, SOON, EXPERIENCE = slice(0, 4), slice(4, 5), slice(5, 6), slice(6, 7)
"""The columns of a context: two harmonics of the hour, the weekend, a short gap, and the history's length."""
CONTEXT = EXPERIENCE.stop
COLUMNS = CONTEXT + 1
"""A profile's row has sums of contexts, then how many visitors they come from."""
MAX_PLACES = 2048
SIZE = MAX_PLACES * COLUMNS
# All of these are tuned.
_CLEAR = 3.0
"""In deviations of the counts' noise."""
_MIN_PLACES = 64
_VISITOR_COLUMN = 0.5
_MIN_SQUARED_NORM = 3.0
_USUAL_WEIGHT = 0.2
"""About what a user's vector is scaled by."""
_PRIOR_VISITORS = 7.0
_MAX_MEAN = 3.0
"""No real context is further from zero, so this bounds only what a hostile state can do."""


def context_of(clock: Array, gap: Array, earlier: Array) -> Array:
    """Each column has about unit variance. `earlier` counts the user's check-ins before. [..., CONTEXT]"""
    rest = (
        1.7 * ((weekday_of(clock) >= SATURDAY) - 0.3),
        2.7 * (soon(gap) - 0.25) * (earlier > 0),
        0.7 * (np.log1p(earlier) - 1.5),
    )
    return np.concatenate([1.4 * on_circle(clock), on_circle(2 * clock), np.stack(rest, -1)], -1, dtype=F32)


def soon(gap: Array) -> Array:
    """1 just after the last check-in, and a half two hours later."""
    return 1 / (1 + gap / 2)


def first_visit_contexts(history: History) -> Array:
    """[places, CONTEXT], for one user's places after another's, without padding."""
    first = history.first * history.real
    gap = along(history.hours, first) - along(history.hours, np.maximum(first - 1, 0))
    return context_of(*(each[history.real] for each in (along(history.clock, first), gap, first)))


def popular_places(state: State) -> Array:
    """The places whose profiles are released, in rising order."""
    popularity, deviation = state[POPULARITY].numpy(), float(state[DEVIATION])
    best = np.argsort(-popularity, kind="stable")[:MAX_PLACES]
    return np.sort(best[(popularity[best] > _CLEAR * deviation) | (np.arange(len(best)) < _MIN_PLACES)])


def released(state: State) -> tuple[Array, Array, float]:
    """The popular places, their noisy rows, and the deviation of that noise."""
    popular = popular_places(state)
    noisy = state[PROFILES].numpy().reshape(-1, COLUMNS)[: len(popular)]
    return popular, noisy, float(state[PROFILES_DEVIATION])


def position_in(popular: Array, place: Array) -> Array:
    """Each place's row, or one beyond the last."""
    at = np.searchsorted(popular, place)
    return np.where(np.append(popular, -2)[at] == place, at, len(popular))


def contributions(user: Array, place: Array, context: Array, popular: Array) -> ByUser:
    """What users' first visits add to the popular places' rows. Each user's norm is at most 1."""
    row, size = position_in(popular, place), len(popular) + 1
    kept = np.flatnonzero(row < len(popular))
    # Two of a user's own places may match one of the catalogue's. The earlier counts.
    keys, first = np.unique(user[kept].astype(np.int64) * size + row[kept], return_index=True)
    values = np.full((len(keys), COLUMNS), _VISITOR_COLUMN)
    values[:, :CONTEXT] = context[kept[first]]
    squares = np.maximum(np.bincount(keys // size, np.square(values).sum(1)), _MIN_SQUARED_NORM)
    return ByUser(keys, values / np.sqrt(squares)[keys // size, None], size)


def contribution(history: History, popular: Array) -> ByUser:
    """Of the history's one user."""
    place = history.place[0]
    return contributions(np.zeros_like(place), place, first_visit_contexts(history), popular)


@dataclass(frozen=True)
class Profiles:
    """Released profiles, each shrunk to the size of exact sums that would be equally reliable."""

    place: Array
    table: Array
    """[places + 1, COLUMNS], with contexts less the `centre`. The last row is for all other places."""
    shrinkage: Array
    centre: Array
    """The mean context."""

    @classmethod
    def none(cls) -> Self:
        return cls(
            np.zeros(0, np.intp), np.zeros((1, COLUMNS), F32), np.zeros(1, F32), np.zeros(CONTEXT, F32)
        )

    @classmethod
    def of(cls, popular: Array, noisy: Array, deviation: float, popularity: Array) -> Self:
        """`noisy` has a row for each of the `popular` places, summed over the same users as `popularity`."""
        sums, counted = noisy[:, :CONTEXT].astype(float), noisy[:, CONTEXT].astype(float) / _VISITOR_COLUMN
        total, popularity = max(counted.sum(), 1.0), popularity[popular].astype(float)
        # Popularity is the less noisy measure of a row's weight, but weighs users differently.
        mass = (np.maximum(counted, 0) + 2 * total * popularity / max(popularity.sum(), 1e-9)) / 3
        centre = (sums.sum(0) / total).clip(-_MAX_MEAN, _MAX_MEAN)
        shrinkage = mass / (_USUAL_WEIGHT * mass + deviation**2 + 1e-9)
        table = np.column_stack([sums - mass[:, None] * centre, mass]) * shrinkage[:, None]
        padded = np.pad(table, ((0, 1), (0, 0))), np.pad(shrinkage, (0, 1)), centre
        return cls(popular, *(each.astype(F32) for each in padded))

    def at(self, place: Array, own: ByUser | None = None) -> Array:
        """For each user's row of places, less that user's `contribution`. [users, places, COLUMNS]"""
        row = position_in(self.place, place)
        rows = self.table.take(row, 0)
        if own is not None:
            part = own.at(row) * self.shrinkage[row][..., None]
            part[..., CONTEXT] /= _VISITOR_COLUMN
            part[..., :CONTEXT] -= part[..., CONTEXT:] * self.centre
            rows -= part
        return rows


def mean_contexts(rows: Array) -> Array:
    """Posterior means, under a prior at the centre. [..., CONTEXT]"""
    means: Array = rows[..., :CONTEXT] / (np.maximum(rows[..., CONTEXT:], 0) + F32(_PRIOR_VISITORS))
    return means.clip(-_MAX_MEAN, _MAX_MEAN)


def log_lifts(context: Array, means: Array, columns: slice) -> Array:
    """Of each query's centred context at each place, against the average place. [users, queries, places]"""
    means = means[..., columns]
    lifts: Array = context[..., columns] @ means.mT - np.square(means).sum(-1)[:, None] / 2
    return lifts
