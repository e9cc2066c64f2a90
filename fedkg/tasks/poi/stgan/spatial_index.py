"""A spatial index: the catalogue sorted along a Hilbert curve, so that nearby places have nearby ranks.

Home cells are runs of equally many places. They follow the catalogue's density, so one definition suits a
town and a continent.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fedkg.tasks.poi.common.catalog import Catalog, on_sphere
from fedkg.tasks.poi.common.history import Array

CELLS = 128
_BITS = 22  # About ten metres.
_ANY_CATEGORY = -2


def hilbert_index(x: Array, y: Array, bits: int) -> Array:
    """How far along the curve each cell of a square grid lies."""
    index = np.zeros_like(x)
    for bit in reversed(range(bits)):
        right, up = (x >> bit) & 1, (y >> bit) & 1
        index = 4 * index + ((3 * right) ^ up)
        mirror = -(right & ~up & 1)
        x, y = np.where(up, x, y ^ mirror), np.where(up, y, x ^ mirror)
    return index


@dataclass(frozen=True, eq=False, kw_only=True)
class SpatialIndex:
    """All that the generator derives from the catalogue alone."""

    latitude: Array
    longitude: Array
    category: Array
    category_share: Array
    """Each category's share of all places."""
    point: Array
    rank: Array
    """Each place's position along the curve."""
    cell: Array
    places: Array
    """The curve twice: first with every place, then category by category."""
    keys: Array
    """Sorted search keys, one for each entry of `places`."""


@lru_cache(maxsize=2)
def spatial_index_of(catalog: Catalog) -> SpatialIndex:
    size = len(catalog)
    x, y = (
        ((degrees + 180) / 360 * (2**_BITS - 1)).astype(np.int64)
        for degrees in (catalog.longitude, catalog.latitude)
    )
    along = np.argsort(hilbert_index(x, y, _BITS), kind="stable")
    rank = np.argsort(along)
    by_category = along[np.argsort(catalog.category[along], kind="stable")]
    places = np.concatenate([along, by_category])
    groups = np.concatenate([np.full(size, _ANY_CATEGORY), catalog.category[by_category]])
    return SpatialIndex(
        latitude=catalog.latitude,
        longitude=catalog.longitude,
        category=catalog.category,
        category_share=np.bincount(catalog.category + 1, minlength=1)[1:] / size,
        point=on_sphere(catalog.latitude, catalog.longitude).T.astype(np.float32, order="C"),
        rank=rank,
        cell=rank * CELLS // size,
        places=places,
        keys=groups * size + rank[places],
    )


class NeighbourSampler:
    """Draws places in proportion to their popularity, at every scale of distance from a given place."""

    def __init__(self, index: SpatialIndex, popularity: Array) -> None:
        self._index = index
        self._mass = np.concatenate([[0.0], np.cumsum((popularity / popularity.mean())[index.places])])

    def around(self, place: Array, category: Array | None, count: int, rng: np.random.Generator) -> Array:
        """[len(place), count] places, of the given categories if any, at log-uniform offsets on the curve."""
        index, size = self._index, len(self._index.rank)
        group = np.full(len(place), _ANY_CATEGORY) if category is None else category.astype(np.int64)
        keys = group * size + np.array([[0], [size], [0], [1]])
        keys[2:] += index.rank[place]
        low, high, before, after = self._mass[np.searchsorted(index.keys, keys)][..., None]
        span = high - low
        scale = (np.arange(count) + rng.random((len(place), count))) / count
        offset = ((span + 1) ** scale - 1) / 2
        target = np.where(rng.random(offset.shape) < 0.5, before - offset, after + offset)
        found = np.searchsorted(self._mass, low + (target - low) % span, "right") - 1
        places: Array = index.places[np.minimum(found, 2 * size - 1)]
        return places
