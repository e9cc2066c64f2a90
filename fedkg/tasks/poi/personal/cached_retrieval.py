"""Caches each place's neighbours. Users fill this cache, so only the personal track may have it."""

from functools import cached_property

import numpy as np

from fedkg.tasks.poi.common.candidate_pool import PlaceIndex
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.places import LEVELS, NEAREST, Retriever


class _CachingRetriever(Retriever):
    @cached_property
    def _cache(self) -> tuple[Array, Array]:
        places = len(self.by_popularity)
        return np.zeros((places, LEVELS * min(NEAREST, places)), np.int32), np.zeros(places, bool)

    def around_places(self, place: Array, position: Array) -> Array:
        neighbours, cached = self._cache
        found: Array = neighbours[place]
        missing = ~cached[place] | (place < 0)
        if missing.any():
            found[missing] = self.around(position[missing])
            fresh = missing & (place >= 0)
            neighbours[place[fresh]] = found[fresh]
            cached[place[fresh]] = True
        return found


class CachingPlaceIndex(PlaceIndex):
    @cached_property
    def retriever(self) -> Retriever:
        return _CachingRetriever.of(self.places, self.counts.popularity)
