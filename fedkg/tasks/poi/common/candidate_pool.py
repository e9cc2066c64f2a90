"""Retrieval: the pool of new places around those that a user knows, and a proposal distribution over each.

Nothing about a query depends on a check-in at or after its time.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedkg.tasks.poi.common.history import Array, History, Queries, along, compacted
from fedkg.tasks.poi.common.place_profiles import Profiles
from fedkg.tasks.poi.common.places import NEAREST, Places, Retriever
from fedkg.tasks.poi.common.statistics import ByUser, Contributions, PlaceCounts
from fedkg.tasks.poi.common.user_features import F32, UserFeatures

ONE_VISITOR = 0.2
"""About what one user adds to a place's popularity."""
_STEP_BITS = 10
"""Enough to number the distinct places of a history."""


class Reach(NamedTuple):
    """The size of a pool. The defaults are tuned."""

    nearest: int = NEAREST
    """Around each known place, at each level of popularity."""
    popular: int = 24
    """How many of the most popular places are in every pool."""


USUAL_REACH = Reach()


@dataclass(frozen=True)
class PlaceIndex:
    """The places, their counts and profiles, and the indexes that retrieval needs."""

    places: Places
    counts: PlaceCounts
    profiles: Profiles = field(default_factory=Profiles.none)

    @cached_property
    def retriever(self) -> Retriever:
        return Retriever.of(self.places, self.counts.popularity)

    @cached_property
    def by_category(self) -> list[Array]:
        order = np.argsort(self.places.category, kind="stable")
        starts = np.searchsorted(self.places.category[order], range(self.places.categories))
        return np.split(order, starts)[1:]

    @cached_property
    def cell_popularity(self) -> list[Array]:
        """The sum in each cell of each of `Places.grids`."""
        return [np.bincount(cell, self.counts.popularity).astype(F32) for cell in self.places.grids]

    @cached_property
    def total_attraction(self) -> float:
        return float(attraction(self.counts.popularity).sum(dtype=float))

    @cached_property
    def category_share(self) -> Array:
        """Each category's share of all visits. The last is that of places with no category."""
        slots = self.places.categories + 1
        mass = np.bincount(self.places.category % slots, self.counts.popularity + ONE_VISITOR / 2, slots)
        share: Array = (mass / mass.sum() + 1e-4).astype(F32)
        return share


class CandidatePool:
    def __init__(
        self,
        history: History,
        queries: Queries,
        place_index: PlaceIndex,
        *,
        own: Contributions | None = None,
        own_profiles: ByUser | None = None,
        here: Array | None = None,
        also: Array | None = None,
        excluded: Array | None = None,
        reach: Reach = USUAL_REACH,
    ) -> None:
        """`own` and `own_profiles` are the users' contributions to `place_index`, which are left out.

        `here` is where each user is, or NaN for their last place. `also` are further places for each user's
        pool, and `excluded` those to keep out of it. Both are padded with -1.
        """
        self.history, self.queries, self.place_index, self.own = history, queries, place_index, own
        self.own_profiles = own_profiles
        self.user = UserFeatures(history, queries)
        self.origin = along(history.position, self.user.last)
        """Where the user is at each query. [users, queries, 3]"""
        if here is not None:
            self.origin = np.where(np.isnan(here[:, None]), self.origin, here[:, None])
        self.place, eligible = self._retrieve(also, excluded, reach)
        """Each user's pool, in rising order, then padding: a place beyond the last. [users, pool]"""
        listed = np.minimum(self.place, len(place_index.places) - 1)
        self.position = place_index.places.position.take(listed, 0)
        self.category = place_index.places.category[listed]
        self.popularity = place_index.counts.popularity_at(listed, own)
        self.visit_share = normalised(np.sqrt(self.user.weighted_visits("visit_share")))
        """The proposal distribution over known places. [users, queries, known]"""
        self.proposal = normalised(self._gravity() * eligible)
        """The proposal distribution over new places. [users, queries, pool]"""

    def _retrieve(self, also: Array | None, excluded: Array | None, reach: Reach) -> tuple[Array, Array]:
        """The pool, and which of it is eligible at each query: near a place known by then, yet unvisited."""
        history, retriever, beyond = self.history, self.place_index.retriever, len(self.place_index.places)
        (users, known), real = history.place.shape, history.real
        found = retriever.around_places(history.place[real], history.position[real], reach.nearest)
        # Each entry has a place in its high bits, and in its low ones how many places must be known by then.
        padding = beyond << _STEP_BITS
        around = np.full((users, known, found.shape[1]), padding)
        around[real] = (found.astype(np.int64) << _STEP_BITS) + np.nonzero(real)[1][:, None] + 1
        always = np.tile(retriever.by_popularity[: reach.popular], (users, 1))
        if also is not None:
            always = np.hstack([always, np.where(also < 0, beyond, also)])
        entries = np.hstack([always << _STEP_BITS, around.reshape(users, -1)])
        entries.sort()
        place = entries >> _STEP_BITS
        earliest = place < beyond
        earliest[:, 1:] &= place[:, 1:] != place[:, :-1]
        entries = compacted(entries, earliest, padding + known + 1)
        pool, needs_known = entries >> _STEP_BITS, (entries & (1 << _STEP_BITS) - 1).astype(np.int16)

        # Places are in order of first visit, so each is new while no more than its index are known.
        new_until = np.full(pool.shape, known, np.int16)
        user, step, column = find(pool, history.place, beyond)
        np.minimum.at(new_until, (user, column), step.astype(np.int16))
        if excluded is not None:
            user, _, column = find(pool, excluded, beyond)
            new_until[user, column] = -1
        count = self.user.known.sum(2, np.int16, keepdims=True)
        return pool, (needs_known[:, None] <= count) & (count <= new_until[:, None])

    def _gravity(self) -> Array:
        """A gravity model. The shorter the gap, the more the last place counts against the usual ones."""
        weight = (0.1 + 0.6 / (1 + self.user.gap / 3))[..., None]
        usual = distance_decay(np.sqrt(squared_km(self.history.position, self.position)))
        decay = ((1 - weight) * self.visit_share) @ usual
        decay += weight * distance_decay(np.sqrt(squared_km(self.origin, self.position)))
        decay *= attraction(self.popularity)[:, None]
        return decay


def find(pool: Array, place: Array, beyond: int) -> tuple[Array, Array, Array]:
    """For each of `place` that is in its user's pool: the user, and its columns there and in the pool."""
    offset = (beyond + 1) * np.arange(len(pool))[:, None]
    keys, wanted = (pool + offset).ravel(), place + offset
    at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    user, column = np.nonzero((keys[at] == wanted) & (place >= 0))
    return user, column, at[user, column] - user * pool.shape[1]


def squared_km(one: Array, other: Array) -> Array:
    """Between each user's two sets of positions, by one matrix product. [users, one, other]"""
    left, right = np.ones((*one.shape[:2], 5)), np.ones((len(other), 5, other.shape[1]))
    left[..., :3], right[:, :3] = -2 * one, other.mT
    left[..., 3], right[:, 4] = np.einsum("upx,upx->up", one, one), np.square(right[:, :3]).sum(1)
    # In float64, rounding leaves about a tenth of a metre.
    squares = (left @ right).astype(F32)
    return np.abs(squares, out=squares)


def distance_decay(km: Array) -> Array:
    """With `attraction`, the gravity model of where people go. The constants of both are tuned.

    It is 1 / (0.15 + km + km² / 10).
    """
    decay = km + 10
    decay *= km
    decay += 1.5
    np.divide(10, decay, out=decay)
    return decay


def attraction(popularity: Array) -> Array:
    return (popularity + ONE_VISITOR) ** 0.75


def normalised(weights: Array) -> Array:
    shares: Array = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    return shares
