"""A request's filters, and a search by popularity and distance for places that pass them."""

from dataclasses import dataclass

import numpy as np

from fedkg.tasks.poi.common.candidate_pool import PlaceIndex, attraction, distance_decay
from fedkg.tasks.poi.common.history import Array

# With a position and no categories, a search weighs this many places at each level of popularity.
_NEIGHBOURS = 256


@dataclass(frozen=True, kw_only=True)
class CandidateFilter:
    radius_km: float | None = None
    """Around the user's position."""
    categories: tuple[int, ...] | None = None
    new_only: bool = False

    @property
    def narrows(self) -> bool:
        """Whether the places around the user's own may all fail it."""
        return self.radius_km is not None or self.categories is not None

    def allows(self, here: Array, position: Array, category: Array) -> Array:
        """By distance and category. `here` is one position for each row of places."""
        allowed = np.ones(category.shape, bool)
        if self.radius_km is not None:
            allowed &= np.linalg.norm(position - here[..., None, :], axis=-1) <= self.radius_km
        if self.categories is not None:
            allowed &= np.isin(category, self.categories)
        return allowed


def search(
    place_index: PlaceIndex, filters: CandidateFilter, here: Array, excluded: Array, count: int
) -> tuple[Array, Array]:
    """Up to `count` places that pass, best first by the gravity model, and each one's probability.

    `here` is NaN if unknown. Neither the order nor a probability depends on `count`.
    """
    places, retriever, located = place_index.places, place_index.retriever, not np.isnan(here).any()
    count += len(excluded)

    def weighed(found: Array) -> tuple[Array, Array]:
        found = found[filters.allows(here, places.position[found], places.category[found])]
        odds = attraction(place_index.counts.popularity[found]).astype(float)
        if located:
            odds *= distance_decay(np.linalg.norm(places.position[found] - here, axis=1))
        best = np.argsort(-odds, kind="stable")
        return found[best], odds[best]

    def nearby(count: int) -> Array:
        return np.union1d(retriever.by_popularity[:count], retriever.around(here[None], count))

    if filters.categories is None and not located:
        found, odds = weighed(retriever.by_popularity[:count])
        odds /= place_index.total_attraction
    else:
        kinds = [place_index.by_category[each] for each in filters.categories or ()]
        found, odds = weighed(np.concatenate(kinds) if kinds else nearby(_NEIGHBOURS))
        odds /= odds.sum()
        if not kinds and len(found) < count > _NEIGHBOURS:
            further = weighed(np.setdiff1d(nearby(count), found))[0]
            found, odds = np.concatenate([found, further]), np.pad(odds, (0, len(further)))
    kept = np.flatnonzero(~np.isin(found[:count], excluded))[: count - len(excluded)]
    return found[kept], odds[kept]
