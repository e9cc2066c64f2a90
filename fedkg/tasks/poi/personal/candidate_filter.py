"""A request's filters, and a search by popularity and distance for places that pass them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedkg.tasks.poi.common.candidate_set import PlaceIndex, attraction, distance_decay
from fedkg.tasks.poi.common.history import Array


class RankedPlace(NamedTuple):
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
    excluded: Array | None = None
    """Places that the user knows, if only new ones are wanted."""

    def allows(self, place: Array, position: Array, category: Array) -> Array:
        allowed = np.ones(len(place), bool)
        if self.here is not None and self.radius_km is not None:
            allowed &= np.linalg.norm(position - self.here, axis=1) <= self.radius_km
        if self.categories is not None:
            allowed &= np.isin(category, self.categories)
        if self.excluded is not None:
            allowed &= ~np.isin(place, self.excluded) & (place >= 0)
        return allowed


def search(place_index: PlaceIndex, filters: CandidateFilter, count: int) -> tuple[Array, Array]:
    """Up to `count` places that pass, best first by the gravity model, and each one's probability."""
    places, retriever = place_index.places, place_index.retriever
    if filters.categories is not None:
        found = np.concatenate([place_index.by_category[each] for each in np.unique(filters.categories)])
    else:
        enough = count + (0 if filters.excluded is None else len(filters.excluded))
        found = retriever.by_popularity[:enough]
        if filters.here is not None:
            found = np.union1d(found, retriever.around(filters.here[None], enough))
    found = found[filters.allows(found, places.position[found], places.category[found])]
    odds = attraction(place_index.counts.popularity[found])
    if filters.here is not None:
        odds = odds * distance_decay(np.linalg.norm(places.position[found] - filters.here, axis=1))
    best = np.argsort(-odds, kind="stable")[:count]
    return found[best], odds[best] / odds.sum()
