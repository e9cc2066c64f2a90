"""Caches each place's neighbours. Users fill this cache, so only the personal track may have it."""

from functools import cached_property

import numpy as np

from fedkg.tasks.poi.common.candidate_pool import PlaceIndex
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.places import Retriever


class _CachingRetriever(Retriever):
    @cached_property
    def _caches(self) -> dict[int, tuple[Array, Array]]:
        return {}

    def around_places(self, place: Array, position: Array, nearest: int) -> Array:
        if nearest not in self._caches:
            places, width = len(self.by_popularity), self.around(position[:1], nearest).shape[1]
            self._caches[nearest] = np.zeros((places, width), np.int32), np.zeros(places, bool)
        neighbours, cached = self._caches[nearest]
        found: Array = neighbours[place]
        missing = ~cached[place] | (place < 0)
        if missing.any():
            found[missing] = self.around(position[missing], nearest)
            fresh = missing & (place >= 0)
            neighbours[place[fresh]] = found[fresh]
            cached[place[fresh]] = True
        return found


class CachingPlaceIndex(PlaceIndex):
    @cached_property
    def retriever(self) -> Retriever:
        return _CachingRetriever.of(self.places, self.counts.popularity)
