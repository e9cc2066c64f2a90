"""All that a silo knows about places: its own users' visits, with the released counts folded in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedkg.task.stage import State
from fedkg.tasks.poi.common import state_keys, statistics
from fedkg.tasks.poi.common.candidate_set import CandidateSet, PlaceIndex
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array, History, latest
from fedkg.tasks.poi.common.places import Places
from fedkg.tasks.poi.common.statistics import Profile
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.cached_retrieval import CachingPlaceIndex
from fedkg.tasks.poi.personal.collaborative_features import Crowd, CrowdFeatures, Visits
from fedkg.tasks.poi.personal.own_places import OwnPlaces

LARGEST_CROWD = 50_000


@dataclass(frozen=True, eq=False)
class FeatureStore:
    own_places: OwnPlaces
    profile: Profile
    visits: Visits
    users: Sequence[str]
    """The ids of the users in `visits`, so that each can be left out of their own features."""

    @classmethod
    def of(cls, table: CheckIns, catalog: Catalog, state: State | None, seed: int) -> Self:
        own_places = OwnPlaces.of(table, catalog)
        places = own_places.places
        chosen = np.random.default_rng(seed).permutation(table.users)[:LARGEST_CROWD].tolist()
        visits = Visits.of(History.of(latest(own_places.rows_of(table, user)), places) for user in chosen)
        counts = np.zeros(statistics.size(places))
        starts = np.searchsorted(visits.user, np.arange(1, len(chosen)))
        for place, manner in zip(
            np.split(visits.place, starts), np.split(visits.manner, starts), strict=True
        ):
            index, value = statistics.contribution(place, manner, places)
            counts[index] += value
        if state is not None:
            counts += _other_silos(counts, state, places, len(catalog))
        return cls(own_places, Profile.of(counts, places), visits, chosen)

    @cached_property
    def world(self) -> PlaceIndex:
        return CachingPlaceIndex(self.own_places.places, self.profile)

    @cached_property
    def _crowd(self) -> Crowd:
        return Crowd(self.visits, len(self.own_places.places))

    @cached_property
    def _number_of(self) -> dict[str, int]:
        return {user: number for number, user in enumerate(self.users)}

    def scene(
        self,
        user_id: str,
        rows: Mapping[str, Array],
        time: Array,
        utc_offset: Array,
        here: Array | None = None,
        also: Array | None = None,
    ) -> tuple[CandidateSet, CrowdFeatures]:
        user = self._number_of.get(user_id, -1)
        history = History.of(rows, self.world.places)
        own = statistics.contribution(*self._crowd.of_user(user), self.world.places)
        scene = CandidateSet(
            history, history.moments(time, utc_offset), self.world, own=own, here=here, also=also
        )
        return scene, CrowdFeatures(self._crowd, scene, user)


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
