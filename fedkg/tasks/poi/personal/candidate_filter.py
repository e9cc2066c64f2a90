"""What a request may ask beyond "where next?", and places that fit it, found without a history."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedkg.tasks.poi.common.candidate_set import PlaceIndex, attraction, pull
from fedkg.tasks.poi.common.history import Array


class Pick(NamedTuple):
    place: int
    """An index into `Places`, or -1 for a place that only the user's history has."""
    own_place: int
    """As in the user's rows, or -1 for a place that they have not visited."""
    score: float
    reason: str


@dataclass(frozen=True, kw_only=True)
class CandidateFilter:
    here: Array | None = None
    """Where the user is, as from `position_km`."""
    radius_km: float | None = None
    """Around `here`."""
    categories: Array | None = None
    avoided: Array | None = None
    """Places that the user knows, if only new ones are wanted."""

    def allows(self, place: Array, position: Array, category: Array) -> Array:
        allowed = np.ones(len(place), bool)
        if self.here is not None and self.radius_km is not None:
            allowed &= np.linalg.norm(position - self.here, axis=1) <= self.radius_km
        if self.categories is not None:
            allowed &= np.isin(category, self.categories)
        if self.avoided is not None:
            allowed &= ~np.isin(place, self.avoided) & (place >= 0)
        return allowed


def search(world: PlaceIndex, wish: CandidateFilter, count: int) -> tuple[Array, Array]:
    """Up to `count` places that fit, best first by popularity and nearness, and each one's share."""
    places, retriever = world.places, world.retriever
    if wish.categories is not None:
        found = np.concatenate([world.by_category[category] for category in np.unique(wish.categories)])
    else:
        enough = count + (0 if wish.avoided is None else len(wish.avoided))
        found = retriever.by_popularity[:enough]
        if wish.here is not None:
            found = np.union1d(found, retriever.around(wish.here[None], enough))
    found = found[wish.allows(found, places.position[found], places.category[found])]
    odds = attraction(world.profile.popularity[found])
    if wish.here is not None:
        odds = odds * pull(np.linalg.norm(places.position[found] - wish.here, axis=1))
    best = np.argsort(-odds, kind="stable")[:count]
    return found[best], odds[best] / odds.sum()
