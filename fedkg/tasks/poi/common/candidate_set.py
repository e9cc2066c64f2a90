"""Everything that is known about one user's candidates at some moments, as features for the scorer.

Candidates are the places that the user knows, followed by a pool of new ones retrieved around those.
Nothing about a moment depends on a check-in at or after it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from fedkg.tasks.poi.common import user_features
from fedkg.tasks.poi.common.history import Array, History, Queries
from fedkg.tasks.poi.common.places import Places, Retriever
from fedkg.tasks.poi.common.statistics import Profile, lifts
from fedkg.tasks.poi.common.user_features import F, UserHistoryStats, near

FROM_HERE = ("distance", "next door", "short walk", "short ride")
FROM_HISTORY = (
    "block",
    "street",
    "district",
    "town",
    "district at this hour",
    "taste",
    "category at this hour",
)
OF_PLACE = ("popular", "obscure", "busy block", "busy district", "category keeps visitors")
SURROUNDINGS = FROM_HERE + FROM_HISTORY + OF_PLACE
CONTEXT = (*user_features.CONTEXT, "last is popular", "away from home")
MOST_POPULAR = 24
# About what one user adds to a place's popularity.
ONE_VISITOR = 0.2
# About five users' visits: it takes as many to outweigh the average category.
CATEGORY_SMOOTHING = 0.7
WIDTHS_KM = np.array([0.1, 0.5, 2.5, 15.0], F)
FLOORS = np.array([0.01, 0.02, 0.003, 0.01, 0.003, 0.0, 0.0], F)
CENTRES = np.array([-4.3, -2.8, -2.0, -0.7, 0.0, 0.0, 0.0], F)


@dataclass(frozen=True)
class PlaceIndex:
    """The places, and what is known about them."""

    places: Places
    profile: Profile

    @cached_property
    def retriever(self) -> Retriever:
        return Retriever.of(self.places, self.profile.popularity)

    @cached_property
    def by_category(self) -> list[Array]:
        order = np.argsort(self.places.category, kind="stable")
        return np.split(order, np.searchsorted(self.places.category[order], range(self.places.categories)))[
            1:
        ]

    @cached_property
    def category_share(self) -> Array:
        """Each category's part of all visits. The last is that of places with no category."""
        slots = self.places.categories + 1
        mass = np.bincount(self.places.category % slots, self.profile.popularity + ONE_VISITOR / 2, slots)
        share: Array = (mass / mass.sum() + 1e-4).astype(F)
        return share


class CandidateSet:
    def __init__(
        self,
        history: History,
        moments: Queries,
        world: PlaceIndex,
        *,
        own: tuple[Array, Array] | None = None,
        here: Array | None = None,
        also: Array | None = None,
    ) -> None:
        """`own` is the user's contribution to the world's profile, which is left out.

        `here` is where the user is, if not at their last place. `also` are further places for the pool.
        """
        self.history, self.moments, self.world = history, moments, world
        self.habits = UserHistoryStats(history, moments)
        self.known = len(history.place)
        pool, offered = self._pool(also)
        self.place = np.concatenate([history.place, pool])
        self.position = np.concatenate([history.position, world.places.position[pool]])
        self.category = np.concatenate([history.category, world.places.category[pool]])
        self._popularity, self._category_rows = world.profile.at(self.place, self.category, own)
        self._km = cdist(history.position, self.position).astype(F)
        self._from_here = self._km[self.habits.last] if here is None else cdist(here, self.position).astype(F)
        self.spread = _shares(np.sqrt(self.habits.usual))
        self.proposal = _shares(self._gravity() * offered)
        """[moments, pool]: a first guess at which new place it would be."""

    def _pool(self, also: Array | None) -> tuple[Array, Array]:
        """The pool, and which of it is on offer at each moment: near a place known by then, yet unvisited."""
        retriever, visited = self.world.retriever, self.history.place
        always = retriever.by_popularity[:MOST_POPULAR]
        if also is not None:
            always = np.concatenate([always, also])
        around = retriever.around_places(visited, self.history.position)
        pool, found = np.unique(np.concatenate([always, around.ravel()]), return_index=True)
        opens = (found - len(always)) // around.shape[1]
        same = visited[:, None] == pool
        closes = np.where(same.any(0), same.argmax(0), self.known)
        known = self.habits.known.sum(1, keepdims=True)
        return pool, (opens < known) & (known <= closes)

    def _gravity(self) -> Array:
        prompt = (0.1 + 0.6 / (1 + self.habits.gap / 3))[:, None]
        pool = slice(self.known, None)
        closeness = prompt * pull(self._from_here[:, pool]) + (1 - prompt) * (
            self.spread @ pull(self._km[:, pool])
        )
        gravity: Array = closeness * attraction(self._popularity[pool])
        return gravity

    @cached_property
    def _category_lifts(self) -> tuple[Array, Array]:
        profile = self.world.profile
        hourly, loyalty = lifts(self._category_rows, profile.average, CATEGORY_SMOOTHING, self.moments.clock)
        classified = self.category >= 0
        return np.where(classified, hourly, 1), np.where(classified, loyalty, 1)

    @cached_property
    def _from_history(self) -> Array:
        """[FROM_HISTORY, moments x candidates], before the logarithm."""
        others = 1 - np.eye(*self._km.shape, dtype=F)
        closeness = others / (1 + np.square(self._km) / np.square(WIDTHS_KM)[:, None, None])
        alike = (
            others
            * (self.history.category[:, None] == self.category)
            / self.world.category_share[self.category]
        )
        known = self.habits.known.astype(F)
        sums = np.empty((len(FROM_HISTORY), *self._from_here.shape), F)
        np.matmul(self.spread, closeness, out=sums[:4])
        np.matmul(_shares(self.habits.at_this_hour + self.spread / 2), closeness[2], out=sums[4])
        sums[5] = np.where(self.category >= 0, (known @ alike + 8) / (known.sum(1, keepdims=True) + 8), 1)
        sums[6] = np.square(self._category_lifts[0])
        return sums.reshape(len(sums), -1)

    @cached_property
    def _of_place(self) -> Array:
        block, district = self.world.places.density[:, self.place] * (self.place >= 0) / 1.5
        return np.array(
            [
                np.log(self._popularity + ONE_VISITOR) - 0.3,
                2 / (1 + self._popularity / ONE_VISITOR) - 0.5,
                block - 1.2,
                district - 3,
                2 * np.log(self._category_lifts[1]),
            ]
        )

    def cells(self, rows: Array, columns: Array) -> Array:
        """Flat indices into a [moments, candidates] array."""
        cells: Array = rows[:, None] * len(self.place) + columns
        return cells

    def surroundings(self, rows: Array, columns: Array) -> Array:
        """[SURROUNDINGS, rows, candidates] for the candidates in `columns`, [rows, candidates]."""
        cells = self.cells(rows, columns)
        km = self._from_here.take(cells)
        elsewhere = 2 * (columns != self.habits.last[rows, None]).astype(F)
        from_here = [
            np.log1p(np.minimum(km, 300)) - 1.5,
            elsewhere * near(km, 0.08),
            elsewhere * near(km, 0.5),
            elsewhere * near(km, 4) - 1,
        ]
        from_history = (
            np.log(self._from_history.take(cells, 1) + FLOORS[:, None, None]) - CENTRES[:, None, None]
        )
        from_history[4] -= from_history[2] + CENTRES[2]
        return np.concatenate([from_here, from_history, self._of_place.take(columns, 1)])

    @cached_property
    def context(self) -> Array:
        """[moments, CONTEXT]"""
        away = (self.spread * self._from_here[:, : self.known]).sum(1)
        extra = [self._of_place[0, self.habits.last], np.log1p(np.minimum(away, 300)) - 1.5]
        return np.concatenate([self.habits.context(), extra]).T


def pull(km: Array) -> Array:
    """With `attraction`, a gravity model of where people go."""
    odds: Array = 1 / (0.15 + km + np.square(km) / 10)
    return odds


def attraction(popularity: Array) -> Array:
    return (popularity + ONE_VISITOR) ** 0.75


def _shares(weights: Array) -> Array:
    shares: Array = weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)
    return shares
