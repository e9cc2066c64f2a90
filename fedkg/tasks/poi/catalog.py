"""The public list of places, and how a silo's rows are matched to it."""

import json
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts

MATCH_RADIUS_METRES = 50.0
EARTH_RADIUS_METRES = 6_371_000.0
MAX_PLACES = 10_000_000
MAX_CATEGORIES = 100_000
MAX_PACKED_BYTES = 1 << 30

_MAGIC = b"fedkg catalog"
_VERSION = 1
_HEADER = struct.Struct(f"<{len(_MAGIC)}sHQ")
_COLUMNS = np.dtype([("latitude", "<f8"), ("longitude", "<f8"), ("category", "<i4")])


def on_sphere(latitude: ArrayLike, longitude: ArrayLike) -> NDArray[np.float64]:
    """Points in metres from the Earth's centre, where distance has no seam at the poles or the date line."""
    north, east = np.radians(latitude), np.radians(longitude)
    axes = [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
    return EARTH_RADIUS_METRES * np.stack(axes, axis=-1)


@dataclass(frozen=True, eq=False)
class Catalog:
    ids: Texts
    latitude: NDArray[np.float64]
    longitude: NDArray[np.float64]
    category: NDArray[np.int32]
    """An index into `categories`, or -1."""
    categories: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.ids)

    def find(self, ids: Any) -> NDArray[np.int32]:
        """The index of each id, or -1."""
        return np.fromiter((self._index.get(each, -1) for each in ids), np.int32, len(ids))

    def match(self, ids: Any, latitude: ArrayLike, longitude: ArrayLike) -> NDArray[np.int32]:
        """Each row's place: by id, else the nearest within the radius, else -1. Rows never affect each other."""
        return self.fill_by_position(self.find(ids), latitude, longitude)

    def fill_by_position(
        self, place: NDArray[np.int32], latitude: ArrayLike, longitude: ArrayLike
    ) -> NDArray[np.int32]:
        """Replace each -1 in `place` by the nearest place within the radius, if there is one."""
        north, east = np.asarray(latitude, float), np.asarray(longitude, float)
        rows = np.flatnonzero((place < 0) & np.isfinite(north) & np.isfinite(east))
        if len(rows):
            points = on_sphere(north[rows], east[rows])
            nearest = self._tree.query(points, distance_upper_bound=MATCH_RADIUS_METRES)[1]
            place[rows] = np.where(nearest < len(self), nearest, -1)
        return place

    @cached_property
    def _index(self) -> dict[str, int]:
        return dict(zip(self.ids.tolist(), range(len(self)), strict=True))

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(on_sphere(self.latitude, self.longitude), balanced_tree=False)

    def columns(self) -> dict[str, Any]:
        """The catalogue as `write_csv` takes it and the reader reads it."""
        columns = {"poi_id": self.ids, "latitude": self.latitude, "longitude": self.longitude}
        if self.categories:
            columns["category"] = np.array([*self.categories, ""], object)[self.category]
        return columns

    def pack(self) -> bytes:
        """A header, the numbers, then the texts as JSON. Equal catalogues give equal bytes."""
        numbers = np.empty(len(self), _COLUMNS)
        for name in ("latitude", "longitude", "category"):
            numbers[name] = getattr(self, name)
        texts = json.dumps([self.ids.tolist(), self.categories], separators=(",", ":"))
        return _HEADER.pack(_MAGIC, _VERSION, len(self)) + numbers.tobytes() + texts.encode()

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Parse bytes that may come from anyone."""
        _, _, count = _HEADER.unpack_from(packed)
        numbers = np.frombuffer(packed, _COLUMNS, count, _HEADER.size)
        ids, categories = json.loads(packed[_HEADER.size + numbers.nbytes :])
        if len(ids) != count:
            raise InputError("the catalogue is damaged")
        return cls(np.array(ids, object), *(numbers[n].copy() for n in _COLUMNS.names), tuple(categories))
