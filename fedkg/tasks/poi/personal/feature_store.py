"""A silo's inputs to the features: its own users' visits, combined with the released counts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from fedkg.task.stage import State
from fedkg.tasks.poi.common import state_keys, statistics
from fedkg.tasks.poi.common.candidate_set import PlaceIndex
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array, History, latest
from fedkg.tasks.poi.common.places import Places
from fedkg.tasks.poi.common.statistics import PlaceCounts
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.cached_retrieval import CachingPlaceIndex
from fedkg.tasks.poi.personal.collaborative_features import CollaborativeSet, VisitIndex, Visits
from fedkg.tasks.poi.personal.own_places import OwnPlaces

MAX_USERS = 50_000
_ROUNDING = 1e-5
"""Counts below this are float32 rounding error, left by subtracting a user's contribution."""


class UserRequest(NamedTuple):
    """One user's rows, and the times to rank for. Every time has a row before it."""

    user_id: str
    rows: Mapping[str, Array]
    time: Array
    utc_offset: Array


@dataclass(frozen=True, eq=False)
class FeatureStore:
    own_places: OwnPlaces
    counts: PlaceCounts
    visits: Visits
    users: Sequence[str]
    """The ids of the users in `visits`, so that each can be left out of their own features."""

    @classmethod
    def of(cls, table: CheckIns, catalog: Catalog, state: State | None, seed: int) -> Self:
        own_places = OwnPlaces.of(table, catalog)
        places = own_places.places
        chosen = np.random.default_rng(seed).permutation(table.users)[:MAX_USERS].tolist()
        visits = Visits.of(History.of(latest(own_places.rows_of(table, user)), places) for user in chosen)
        counts = _counts(visits, places)
        if state is not None:
            counts += _other_silos(counts, state, places, len(catalog))
        return cls(own_places, PlaceCounts.of(counts, places), visits, chosen)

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
        )

    @cached_property
    def place_index(self) -> PlaceIndex:
        return CachingPlaceIndex(self.own_places.places, self.counts)

    @cached_property
    def _visit_index(self) -> VisitIndex:
        return VisitIndex(self.visits, len(self.own_places.places))

    @cached_property
    def _number_of(self) -> dict[str, int]:
        return {user: number for number, user in enumerate(self.users)}

    def candidates(
        self, request: UserRequest, here: Array | None = None, also: Array | None = None
    ) -> CollaborativeSet:
        user = self._number_of.get(request.user_id, -1)
        history = History.of(request.rows, self.own_places.places)
        queries = history.queries(request.time, request.utc_offset)
        return CollaborativeSet(self._visit_index, user, history, queries, self.place_index, here, also)


def _counts(visits: Visits, places: Places) -> Array:
    counts = np.zeros(statistics.size(places))
    for rows in np.split(np.arange(len(visits.user)), np.flatnonzero(np.diff(visits.user)) + 1):
        index, value = statistics.contribution(visits.place[rows], visits.pattern[rows], places)
        counts[index] += value
    return counts


def _other_silos(own: Array, state: State, places: Places, listed: int) -> Array:
    """A silo knows its own part of the released counts exactly, so only the remainder needs denoising."""
    everyone, deviation = state[state_keys.COUNTS].double().numpy(), float(state[state_keys.DEVIATION])
    popularity, table = slice(listed), slice(len(places), len(places) + len(everyone) - listed)
    others = np.zeros_like(own)
    others[popularity] = statistics.denoise(
        everyone[:listed] - own[popularity], deviation, places, own[popularity]
    )
    others[table] = statistics.discounted(
        everyone[listed:] - own[table], deviation, others[popularity], places
    )
    return others
