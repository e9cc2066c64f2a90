"""Candidates at some queries, and their features, in tables at the end as in `user_features`.

Candidates are places that the user knows, and new ones that were chosen from a `CandidatePool`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedkg.tasks.poi.common.candidate_pool import ONE_VISITOR, CandidatePool, normalised, squared_km
from fedkg.tasks.poi.common.history import Array, along, compacted
from fedkg.tasks.poi.common.place_profiles import context_of
from fedkg.tasks.poi.common.statistics import lifts
from fedkg.tasks.poi.common.user_features import F32, QUERY_FEATURES, USER_FEATURES, evaluate, near

CATEGORY_SMOOTHING = 0.7
"""Tuned: it takes about five users' visits to outweigh the average category."""
SCALES_KM = {"block": 0.1, "street": 0.5, "district": 2.5, "town": 15.0}


@dataclass(frozen=True)
class Choice:
    """Some candidates for each of some queries."""

    rows: Array
    """The queries, numbered through all users."""
    known: Array
    """Each query's columns of the history's places."""
    new: Array
    """Each query's columns of the pool."""
    weight: Array
    """The importance weight, which multiplies a candidate's odds. It is 0 for padding."""


@dataclass(frozen=True)
class Features:
    """The scorer's input, for known and for new candidates: [features, queries, candidates]."""

    known: Array
    new: Array
    context: Array
    """[CONTEXT_FEATURES, queries]"""
    weight: Array


class CandidateSet:
    """Each user has slots: the history's `known` places, then those of the pool that any query chose."""

    def __init__(self, pool: CandidatePool, choice: Choice) -> None:
        self.pool, self.choice, self.user, self.visit_share = pool, choice, pool.user, pool.visit_share
        self.history, self.queries, self.place_index = pool.history, pool.queries, pool.place_index
        history, places = pool.history, pool.place_index.places
        self.known, self.owner = history.place.shape[1], choice.rows // pool.queries.cut.shape[1]
        cells = self.owner[:, None] * pool.place.shape[1] + choice.new
        chosen = np.zeros(pool.place.shape, bool)
        chosen.ravel()[cells] = True
        new = compacted(np.minimum(pool.place, len(places) - 1), chosen, 0)
        self.columns = np.hstack([choice.known, (np.cumsum(chosen, axis=1) + (self.known - 1)).take(cells)])
        """Each candidate's slot. [queries, candidates]"""
        self.place = np.hstack([history.place, new])
        self.position = np.hstack([history.position, places.position.take(new, 0)])
        self.category = np.hstack([history.category, places.category[new]])
        self.density = places.density.take(self.place, 1) * (self.place >= 0) / 1.5
        self.popularity = self.place_index.counts.popularity_at(self.place, pool.own)
        self.squared_km = squared_km(history.position, self.position)
        self.km_away = np.sqrt(squared_km(pool.origin, self.position))
        self.slots = self.owner[:, None] * self.place.shape[1] + self.columns
        """Each candidate's entry in a flattened table of [users, slots]."""
        self.cells = choice.rows[:, None] * self.place.shape[1] + self.columns
        """Each candidate's entry in a flattened table of [users, queries, slots]."""

    @cached_property
    def category_lifts(self) -> tuple[Array, Array]:
        counts, classified = self.place_index.counts, self.category >= 0
        rows = counts.categories_at(self.category, self.pool.own)
        hourly, revisits = lifts(rows, counts.average, CATEGORY_SMOOTHING, self.queries.clock)
        return np.where(classified[:, None], hourly, 1), np.where(classified, revisits, 1)

    @cached_property
    def proximity(self) -> dict[str, Array]:
        """By scale, a Cauchy kernel between distinct places. [users, known, slots]"""
        kernels = self.squared_km + _SQUARED_SCALES
        np.divide(_SQUARED_SCALES, kernels, out=kernels)
        kernels[..., range(self.known), range(self.known)] = 0
        return dict(zip(SCALES_KM, kernels, strict=True))

    @cached_property
    def released_profiles(self) -> Array:
        return self.place_index.profiles.at(self.place, self.pool.own_profiles)

    @cached_property
    def query_context(self) -> Array:
        return context_of(self.queries.clock, self.user.gap, self.queries.cut)

    def hourly_visit_share(self) -> Array:
        return normalised(self.user.weighted_visits("same_hour_and_day_type") + self.visit_share / 2)

    def category_preference(self) -> Array:
        """The category's share of the user's other places over its share of all visits, smoothed."""
        same = (self.history.category[:, :, None] == self.category[:, None]).astype(F32)
        same[:, range(self.known), range(self.known)] = 0
        known = self.user.known.astype(F32)
        lift = (known @ same) / self.place_index.category_share[self.category][:, None]
        return np.where(self.category[:, None] >= 0, (lift + 8) / (known.sum(2, keepdims=True) + 8), 1)

    def candidate_features(self) -> list[Array]:
        """`CANDIDATE_FEATURES`, in parts of [features, queries, candidates]."""
        moved = (self.columns != self.user.last.take(self.choice.rows)[:, None]).astype(F32)
        distance = evaluate(DISTANCE_FEATURES, self.km_away.take(self.cells), moved)
        affinity = np.array(
            [feature(self).take(self.cells) for feature, _, _ in AFFINITY_FEATURES.values()], F32
        )
        affinity = np.log(affinity + _FLOORS) - _CENTRES
        affinity[_HOURLY] -= affinity[_DISTRICT] + _CENTRES[_DISTRICT]
        return [distance, affinity, self.of_slots(evaluate(PLACE_FEATURES, self))]

    def of_slots(self, table: Array) -> Array:
        """From [features, users, slots] to [features, queries, candidates]."""
        features: Array = table.reshape(len(table), -1).take(self.slots, 1)
        return features

    def features(self) -> Features:
        choice, parts = self.choice, self.candidate_features()
        known = choice.known.shape[1]
        of_user = np.zeros((len(USER_FEATURES), len(choice.rows), 0), F32)
        if known:
            of_user = self.user.features(choice.rows, choice.known)
        context = np.concatenate([evaluate(QUERY_FEATURES, self.user), evaluate(LOCATION_FEATURES, self)])
        return Features(
            known=np.concatenate([of_user, *(part[..., :known] for part in parts)]),
            new=np.concatenate([part[..., known:] for part in parts]),
            context=context.reshape(len(context), -1).take(choice.rows, 1),
            weight=choice.weight,
        )


def _log_km(km: Array) -> Array:
    return np.log1p(np.minimum(km, 300)) - 1.5


def _log_popularity(popularity: Array) -> Array:
    return np.log(popularity + ONE_VISITOR) - 0.3


Feature = Callable[[CandidateSet], Array]

# Distance from where the user is. `moved` is false for their last place. [queries, candidates]
DISTANCE_FEATURES: Mapping[str, Callable[[Array, Array], Array]] = {
    "log_distance": lambda km, moved: _log_km(km),
    "next_door": lambda km, moved: 2 * moved * near(km, 0.08),
    "short_walk": lambda km, moved: 2 * moved * near(km, 0.5),
    "short_ride": lambda km, moved: 2 * moved * near(km, 4) - 1,
}
# Affinity to the user's other places: (x, floor, centre) gives log(x + floor) - centre.
# [users, queries, slots]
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
# The place itself, from the catalogue and the counts over users. [users, slots]
PLACE_FEATURES: Mapping[str, Feature] = {
    "log_popularity": lambda c: _log_popularity(c.popularity),
    "rarely_visited": lambda c: 2 / (1 + c.popularity / ONE_VISITOR) - 0.5,
    "log_places_in_block": lambda c: c.density[0] - 1.2,
    "log_places_in_district": lambda c: c.density[1] - 3,
    "category_revisit_rate": lambda c: 2 * np.log(c.category_lifts[1]),
}
CANDIDATE_FEATURES = (*DISTANCE_FEATURES, *AFFINITY_FEATURES, *PLACE_FEATURES)
# Where the user is. These follow `QUERY_FEATURES` in the context. [users, queries]
LOCATION_FEATURES: Mapping[str, Feature] = {
    "last_place_popularity": lambda c: _log_popularity(along(c.popularity, c.user.last)),
    "distance_to_own_places": lambda c: _log_km((c.visit_share * c.km_away[..., : c.known]).sum(2)),
}
CONTEXT_FEATURES = (*QUERY_FEATURES, *LOCATION_FEATURES)

_FLOORS, _CENTRES = np.array([row[1:] for row in AFFINITY_FEATURES.values()], F32).T[..., None, None]
_DISTRICT, _HOURLY = map(list(AFFINITY_FEATURES).index, ("visits_in_district", "district_at_this_hour"))
_SQUARED_SCALES = np.square(np.array(list(SCALES_KM.values()), F32))[:, None, None, None]
