"""The places that can be recommended, and nearest-neighbour retrieval among them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from fedkg.tasks.poi.common.catalog import EARTH_RADIUS_METRES, Catalog, on_sphere
from fedkg.tasks.poi.common.nearest import sliding_midpoint_tree, thinned

EARTH_RADIUS_KM = EARTH_RADIUS_METRES / 1000
# People go far only for popular places. So a search finds the nearest places at each of several levels. The
# first level holds all places, and each later one the most popular part of the one before. These are tuned.
LEVELS = 4
NEAREST = 12
SMALLEST_LEVEL = 96
# One tree holds all levels, far apart along a fourth axis, so one query serves them all.
_HEIGHTS = 10 * EARTH_RADIUS_KM * np.arange(LEVELS)
# These bound a look-up's work. Only the most popular few places of one spot are retrieved by position, and a
# place may be retrieved instead of one that is nearer by less than the tolerance.
_SAME_SPOT_KM, _MAX_PER_SPOT = 0.0005, 4 * NEAREST
_TOLERANCE = 0.02


def position_km(latitude: NDArray[Any], longitude: NDArray[Any]) -> NDArray[np.float64]:
    """Cartesian coordinates. Unknown positions lie at the Earth's centre, equally far from everywhere."""
    points = on_sphere(latitude, longitude) / 1000
    return np.where(np.isnan(points[..., :1]), 0.0, points)


@dataclass(frozen=True)
class Places:
    position: NDArray[np.float64]
    category: NDArray[np.int32]
    """-1 where unknown."""
    categories: int

    @classmethod
    def of(cls, catalog: Catalog) -> Self:
        position = position_km(catalog.latitude, catalog.longitude)
        return cls(position, catalog.category, len(catalog.categories))

    def __len__(self) -> int:
        return len(self.position)

    @cached_property
    def grids(self) -> list[NDArray[np.intp]]:
        """Each place's block, district and town: its cell in three grids, numbered from 0."""
        return [self._cells(km) for km in (0.3, 2.0, 15.0)]

    @cached_property
    def density(self) -> NDArray[np.float32]:
        """[2, places]: the logarithm of how many places share the block, and the district."""
        return np.log([np.bincount(cell)[cell] for cell in self.grids[:2]], dtype=np.float32)

    def _cells(self, km: float) -> NDArray[np.intp]:
        corner = np.floor((self.position + EARTH_RADIUS_KM) / km).astype(np.int64)
        side = int(2 * EARTH_RADIUS_KM / km) + 1
        return np.unique(corner @ [side * side, side, 1], return_inverse=True)[1]


@lru_cache(maxsize=2)
def places_of(catalog: Catalog) -> Places:
    return Places.of(catalog)


@dataclass(frozen=True)
class Retriever:
    by_popularity: NDArray[np.intp]
    _entries: NDArray[np.intp]
    _tree: KDTree
    _fallback: NDArray[np.float64]
    """Stands in for an unknown position, from which a search could rule out no place."""

    @classmethod
    def of(cls, places: Places, popularity: NDArray[Any]) -> Self:
        by_popularity = np.argsort(-popularity, kind="stable")
        sizes = np.geomspace(len(places), min(SMALLEST_LEVEL, len(places)), LEVELS).round().astype(int)
        ranks = thinned(places.position[by_popularity], _SAME_SPOT_KM, _MAX_PER_SPOT)
        sizes = np.searchsorted(ranks, sizes)
        entries = by_popularity[np.concatenate([ranks[:size] for size in sizes])]
        points = np.column_stack([places.position[entries], np.repeat(_HEIGHTS, sizes)])
        return cls(by_popularity, entries, sliding_midpoint_tree(points), places.position[by_popularity[0]])

    def around_places(self, place: NDArray[Any], position: NDArray[Any], nearest: int) -> NDArray[Any]:
        """As `around`. The personal track overrides this to cache by `place`."""
        return self.around(position, nearest)

    def around(self, anchors: NDArray[np.float64], nearest: int = NEAREST) -> NDArray[np.intp]:
        """The nearest places to each anchor position at every level, with repeats. [anchors, places]"""
        anchors = np.where(anchors.any(axis=1, keepdims=True), anchors, self._fallback)
        points = np.column_stack([np.repeat(anchors, LEVELS, axis=0), np.tile(_HEIGHTS, len(anchors))])
        count = min(nearest, len(self.by_popularity), len(self._entries))
        found: NDArray[np.intp] = self._tree.query(points, count, eps=_TOLERANCE)[1]
        return self._entries[found].reshape(len(anchors), -1)
