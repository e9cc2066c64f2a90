"""One user's candidates at some queries, and their features, in tables at the end as in `user_features`.

Candidates are the places that the user knows, followed by a pool of new ones retrieved around those.
Nothing about a query depends on a check-in at or after its time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from fedkg.tasks.poi.common.history import Array, History, Queries
from fedkg.tasks.poi.common.places import Places, Retriever
from fedkg.tasks.poi.common.statistics import PlaceCounts, lifts
from fedkg.tasks.poi.common.user_features import F32, QUERY_FEATURES, UserFeatures, evaluate, near

ALWAYS_RETRIEVED = 24
"""How many of the most popular places are in every pool."""
ONE_VISITOR = 0.2
"""About what one user adds to a place's popularity."""
CATEGORY_SMOOTHING = 0.7
"""Tuned: it takes about five users' visits to outweigh the average category."""
SCALES_KM = {"block": 0.1, "street": 0.5, "district": 2.5, "town": 15.0}


@dataclass(frozen=True)
class PlaceIndex:
    """The places, their counts, and the indexes that retrieval needs."""

    places: Places
    counts: PlaceCounts

    @cached_property
    def retriever(self) -> Retriever:
        return Retriever.of(self.places, self.counts.popularity)

    @cached_property
    def by_category(self) -> list[Array]:
        order = np.argsort(self.places.category, kind="stable")
        starts = np.searchsorted(self.places.category[order], range(self.places.categories))
        return np.split(order, starts)[1:]

    @cached_property
    def category_share(self) -> Array:
        """Each category's share of all visits. The last is that of places with no category."""
        slots = self.places.categories + 1
        mass = np.bincount(self.places.category % slots, self.counts.popularity + ONE_VISITOR / 2, slots)
        share: Array = (mass / mass.sum() + 1e-4).astype(F32)
        return share


class CandidateSet:
    """The first `known` candidates are the history's distinct places, and the rest are the pool."""

    def __init__(
        self,
        history: History,
        queries: Queries,
        place_index: PlaceIndex,
        *,
        own: tuple[Array, Array] | None = None,
        here: Array | None = None,
        also: Array | None = None,
    ) -> None:
        """`own` is the user's contribution to the counts, which is left out.

        `here` is where the user is, if not at their last place. `also` are further places for the pool.
        """
        self.history, self.queries, self.place_index = history, queries, place_index
        self.user = UserFeatures(history, queries)
        self.known = len(history.place)
        pool, eligible = self._retrieve(also)
        self.place = np.concatenate([history.place, pool])
        self.position = np.concatenate([history.position, place_index.places.position[pool]])
        self.category = np.concatenate([history.category, place_index.places.category[pool]])
        self.density = place_index.places.density[:, self.place] * (self.place >= 0) / 1.5
        self.popularity, self._category_rows = place_index.counts.at(self.place, self.category, own)
        self._km = cdist(history.position, self.position).astype(F32)
        self.km_away = self._km[self.user.last] if here is None else cdist(here, self.position).astype(F32)
        self.visit_share = _normalised(np.sqrt(self.user.weighted_visits("visit_share")))
        """The proposal distribution over known places. [queries, known]"""
        self.proposal = _normalised(self._gravity() * eligible)
        """The proposal distribution over new places. [queries, pool]"""

    def _retrieve(self, also: Array | None) -> tuple[Array, Array]:
        """The pool, and which of it is eligible at each query: near a place known by then, yet unvisited."""
        retriever, visited = self.place_index.retriever, self.history.place
        always = retriever.by_popularity[:ALWAYS_RETRIEVED]
        if also is not None:
            always = np.concatenate([always, also])
        around = retriever.around_places(visited, self.history.position)
        pool, found = np.unique(np.concatenate([always, around.ravel()]), return_index=True)
        # Both of these index the history's places, which are in order of first visit.
        retrieved_by = (found - len(always)) // around.shape[1]
        same = visited[:, None] == pool
        visited_as = np.where(same.any(0), same.argmax(0), self.known)
        known_count = self.user.known.sum(1, keepdims=True)
        return pool, (retrieved_by < known_count) & (known_count <= visited_as)

    def _gravity(self) -> Array:
        """A gravity model. The shorter the gap, the more the last place counts against the usual ones."""
        weight = (0.1 + 0.6 / (1 + self.user.gap / 3))[:, None]
        pool = slice(self.known, None)
        from_usual = self.visit_share @ distance_decay(self._km[:, pool])
        decay = weight * distance_decay(self.km_away[:, pool]) + (1 - weight) * from_usual
        gravity: Array = decay * attraction(self.popularity[pool])
        return gravity

    @cached_property
    def category_lifts(self) -> tuple[Array, Array]:
        average = self.place_index.counts.average
        hourly, revisits = lifts(self._category_rows, average, CATEGORY_SMOOTHING, self.queries.clock)
        return np.where(self.category >= 0, hourly, 1), np.where(self.category >= 0, revisits, 1)

    @cached_property
    def proximity(self) -> dict[str, Array]:
        """By scale, a Cauchy kernel between distinct places. [known, candidates]"""
        others = 1 - np.eye(*self._km.shape, dtype=F32)
        return dict(zip(SCALES_KM, others / (1 + np.square(self._km) / _SQUARED_SCALES), strict=True))

    def hourly_visit_share(self) -> Array:
        return _normalised(self.user.weighted_visits("same_hour_and_day_type") + self.visit_share / 2)

    def category_preference(self) -> Array:
        """The category's share of the user's other places over its share of all visits, smoothed."""
        same = (1 - np.eye(*self._km.shape, dtype=F32)) * (self.history.category[:, None] == self.category)
        known = self.user.known.astype(F32)
        lift = known @ (same / self.place_index.category_share[self.category])
        return np.where(self.category >= 0, (lift + 8) / (known.sum(1, keepdims=True) + 8), 1)

    @cached_property
    def _tables(self) -> tuple[Array, Array]:
        affinities = np.array([feature(self) for feature, _, _ in AFFINITY_FEATURES.values()], F32)
        return affinities.reshape(len(affinities), -1), evaluate(PLACE_FEATURES, self)

    def features(self, rows: Array, columns: Array) -> Array:
        """[CANDIDATE_FEATURES, rows, candidates]. `rows` indexes queries, and `columns` their candidates."""
        affinities, of_place = self._tables
        cells = rows[:, None] * len(self.place) + columns
        moved = (columns != self.user.last[rows, None]).astype(F32)
        distance = evaluate(DISTANCE_FEATURES, self.km_away.take(cells), moved)
        affinity = np.log(affinities.take(cells, 1) + _FLOORS) - _CENTRES
        affinity[_HOURLY] -= affinity[_DISTRICT] + _CENTRES[_DISTRICT]
        return np.concatenate([distance, affinity, of_place.take(columns, 1)])

    @cached_property
    def context(self) -> Array:
        """[queries, CONTEXT_FEATURES]"""
        return np.concatenate([evaluate(QUERY_FEATURES, self.user), evaluate(LOCATION_FEATURES, self)]).T


def distance_decay(km: Array) -> Array:
    """With `attraction`, the gravity model of where people go. The constants of both are tuned."""
    return 1 / (0.15 + km + np.square(km) / 10)


def attraction(popularity: Array) -> Array:
    return (popularity + ONE_VISITOR) ** 0.75


def _log_km(km: Array) -> Array:
    return np.log1p(np.minimum(km, 300)) - 1.5


def _log_popularity(popularity: Array) -> Array:
    return np.log(popularity + ONE_VISITOR) - 0.3


def _normalised(weights: Array) -> Array:
    shares: Array = weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)
    return shares


Feature = Callable[[CandidateSet], Array]

# Distance from where the user is. `moved` is false for their last place. [queries, candidates]
DISTANCE_FEATURES: Mapping[str, Callable[[Array, Array], Array]] = {
    "log_distance": lambda km, moved: _log_km(km),
    "next_door": lambda km, moved: 2 * moved * near(km, 0.08),
    "short_walk": lambda km, moved: 2 * moved * near(km, 0.5),
    "short_ride": lambda km, moved: 2 * moved * near(km, 4) - 1,
}
# Affinity to the user's other places: (x, floor, centre) gives log(x + floor) - centre. [queries, candidates]
AFFINITY_FEATURES: Mapping[str, tuple[Feature, float, float]] = {
    # Kernel density of the user's visits around the candidate, at each scale.
    "visits_in_block": (lambda c: c.visit_share @ c.proximity["block"], 0.01, -4.3),
    "visits_in_street": (lambda c: c.visit_share @ c.proximity["street"], 0.02, -2.8),
    "visits_in_district": (lambda c: c.visit_share @ c.proximity["district"], 0.003, -2.0),
    "visits_in_town": (lambda c: c.visit_share @ c.proximity["town"], 0.01, -0.7),
    # `CandidateSet.features` turns this one into a lift over `visits_in_district`.
    "district_at_this_hour": (lambda c: c.hourly_visit_share() @ c.proximity["district"], 0.003, 0.0),
    "category_preference": (lambda c: c.category_preference(), 0.0, 0.0),
    "category_at_this_hour": (lambda c: np.square(c.category_lifts[0]), 0.0, 0.0),
}
# The place itself, from the catalogue and the counts over users. [candidates]
PLACE_FEATURES: Mapping[str, Feature] = {
    "log_popularity": lambda c: _log_popularity(c.popularity),
    "rarely_visited": lambda c: 2 / (1 + c.popularity / ONE_VISITOR) - 0.5,
    "log_places_in_block": lambda c: c.density[0] - 1.2,
    "log_places_in_district": lambda c: c.density[1] - 3,
    "category_revisit_rate": lambda c: 2 * np.log(c.category_lifts[1]),
}
CANDIDATE_FEATURES = (*DISTANCE_FEATURES, *AFFINITY_FEATURES, *PLACE_FEATURES)
# Where the user is. These follow `QUERY_FEATURES` in the context. [queries]
LOCATION_FEATURES: Mapping[str, Feature] = {
    "last_place_popularity": lambda c: _log_popularity(c.popularity[c.user.last]),
    "distance_to_own_places": lambda c: _log_km((c.visit_share * c.km_away[:, : c.known]).sum(1)),
}
CONTEXT_FEATURES = (*QUERY_FEATURES, *LOCATION_FEATURES)

_FLOORS, _CENTRES = np.array([row[1:] for row in AFFINITY_FEATURES.values()], F32).T[..., None, None]
_DISTRICT, _HOURLY = map(list(AFFINITY_FEATURES).index, ("visits_in_district", "district_at_this_hour"))
_SQUARED_SCALES = np.square(np.array(list(SCALES_KM.values()), F32))[:, None, None]
