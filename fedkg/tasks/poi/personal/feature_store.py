"""A silo's inputs to the features: its own users' visits, combined with the released counts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np

from fedkg.task.stage import State
from fedkg.tasks.poi.common import place_profiles, state_keys, statistics
from fedkg.tasks.poi.common.candidate_pool import CandidatePool, PlaceIndex
from fedkg.tasks.poi.common.candidate_set import Choice
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array, History, Queries
from fedkg.tasks.poi.common.place_profiles import Profiles
from fedkg.tasks.poi.common.places import Places
from fedkg.tasks.poi.common.statistics import Contributions, PlaceCounts
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.cached_retrieval import CachingPlaceIndex
from fedkg.tasks.poi.personal.collaborative_features import CollaborativeSet, VisitIndex, Visits
from fedkg.tasks.poi.personal.discovery_features import SiloDiscoverySet
from fedkg.tasks.poi.personal.own_places import OwnPlaces
from fedkg.tasks.poi.personal.windows import latest_windows

MAX_USERS = 50_000
MAX_VISITORS = 256
_ROUNDING = 1e-5
"""Counts below this are float32 rounding error, left by subtracting a user's contribution."""


@dataclass(frozen=True, eq=False)
class FeatureStore:
    own_places: OwnPlaces
    counts: PlaceCounts
    visits: Visits
    users: Sequence[str]
    """The ids of the users in `visits`, so that each can be left out of their own features."""
    profiles: Profiles
    """The other silos' part of the release."""
    max_visitors: int
    """How many of one place's visitors a query reads. The scorers' weights depend on it."""

    @classmethod
    def of(cls, table: CheckIns, catalog: Catalog, state: State | None, seed: int) -> Self:
        own_places = OwnPlaces.of(table, catalog)
        places = own_places.places
        chosen = np.random.default_rng(seed).permutation(len(table.users))[:MAX_USERS]
        windows = latest_windows(table, chosen)
        visits = Visits.of(
            (some, windows.history(table, own_places, some)) for some in windows.batches(table)
        )
        counts, profiles = _counts(visits, places), Profiles.none()
        if state is not None:
            others = _other_silos(counts, state, places, len(catalog))
            counts, profiles = counts + others, _other_profiles(visits, state, others)
        return cls(
            own_places,
            PlaceCounts.of(counts, places),
            visits,
            table.users[chosen].tolist(),
            profiles,
            MAX_VISITORS,
        )

    def alone(self) -> "FeatureStore":
        """The store of the same rows without a shared track."""
        places = self.own_places.places
        store = replace(
            self, counts=PlaceCounts.of(_counts(self.visits, places), places), profiles=Profiles.none()
        )
        # These depend on the silo's rows only, so they need not be built again.
        vars(store).update(_visit_index=self._visit_index, _number_of=self._number_of)
        return store

    def without(self, forgotten: Callable[[str], bool]) -> "FeatureStore":
        """A copy without these users' visits and counts, or the silo's places that only they visited."""
        gone = np.fromiter(map(forgotten, self.users), bool, len(self.users))
        # Users outside the sample may have added places, so a full sample always drops the unvisited ones.
        if not gone.any() and len(self.users) < MAX_USERS:
            return self
        places, visits = self.own_places.places, self.visits.of_users(~gone)
        held = np.concatenate([self.counts.popularity, self.counts.categories[:-1].ravel()])
        left = held - _counts(self.visits.of_users(gone), places)
        left[left < _ROUNDING] = 0
        own_places, kept_places, kept_categories = self.own_places.only(visits.place)
        kept = np.concatenate([kept_places, np.repeat(kept_categories, statistics.COLUMNS)])
        return FeatureStore(
            own_places,
            PlaceCounts.of(left[kept], own_places.places),
            visits.with_places(kept_places),
            list(compress(self.users, ~gone)),
            self.profiles,
            self.max_visitors,
        )

    @cached_property
    def place_index(self) -> PlaceIndex:
        return CachingPlaceIndex(self.own_places.places, self.counts, self.profiles)

    @cached_property
    def _visit_index(self) -> VisitIndex:
        return VisitIndex(self.visits, len(self.own_places.places), self.max_visitors)

    @cached_property
    def _number_of(self) -> dict[str, int]:
        return {user: number for number, user in enumerate(self.users)}

    def numbers_of(self, user_ids: Iterable[str]) -> Array:
        """Each user's number in `visits`, or -1."""
        return np.array([self._number_of.get(each, -1) for each in user_ids], np.intp)

    def pool(self, users: Array, history: History, queries: Queries, **options: Any) -> CandidatePool:
        """`users` are from `numbers_of`, and `options` as in `CandidatePool`."""
        own = Contributions.of(*self._visit_index.of_users(users), self.own_places.places)
        return CandidatePool(history, queries, self.place_index, own=own, **options)

    def candidates(self, users: Array, pool: CandidatePool, choice: Choice) -> CollaborativeSet:
        return CollaborativeSet(pool, choice, self._visit_index, users)

    def discoveries(self, users: Array, pool: CandidatePool, choice: Choice) -> SiloDiscoverySet:
        return SiloDiscoverySet(pool, choice, self._visit_index, users)


def _counts(visits: Visits, places: Places) -> Array:
    index, value = Contributions.of(visits.user, visits.place, visits.pattern, places).entries()
    return np.bincount(index, value, statistics.size(places)).astype(np.float64)


def _other_profiles(visits: Visits, state: State, other_counts: Array) -> Profiles:
    """A job of 0.1.0 released none, and neither did one that lost all of that stage's steps."""
    if state_keys.PROFILES not in state or not state[state_keys.PROFILES].any():
        return Profiles.none()
    popular, noisy, deviation = place_profiles.released(state)
    own = place_profiles.contributions(visits.user, visits.place, visits.context, popular)
    others = noisy - statistics.summed(own.keys % own.size, own.values, len(popular))
    return Profiles.of(popular, others, deviation, other_counts)


def _other_silos(own: Array, state: State, places: Places, listed: int) -> Array:
    """A silo knows its own part of the released counts exactly, so only the remainder needs denoising."""
    everyone, deviation = state[state_keys.COUNTS].double().numpy(), float(state[state_keys.DEVIATION])
    popularity, table = slice(listed), slice(len(places), len(places) + len(everyone) - listed)
    others = np.zeros_like(own)
    # The silo's own counts are no part of the prior: a user could not then be left out of their own features.
    others[popularity] = statistics.denoise(everyone[:listed] - own[popularity], deviation, places)
    others[table] = statistics.discounted(
        everyone[listed:] - own[table], deviation, others[popularity], places
    )
    return others
