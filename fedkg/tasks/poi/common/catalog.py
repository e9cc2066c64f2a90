"""The public list of places, and how a silo's rows are matched to it."""

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts
from fedkg.tables.limits import MAX_CELL_CHARACTERS
from fedkg.tasks.poi.common.nearest import sliding_midpoint_tree, thinned

MATCH_RADIUS_METRES = 50.0
EARTH_RADIUS_METRES = 6_371_000.0
MAX_PLACES = 10_000_000
MAX_CATEGORIES = 100_000
MAX_PACKED_BYTES = 1 << 30

# Of places in one cube of this width, so under a metre apart, only the first is matched by position.
_SAME_SPOT_METRES = 0.5
_MAGIC = b"fedkg catalog"
_VERSION = 1
_HEADER = struct.Struct(f"<{len(_MAGIC)}sHQ")
_COLUMNS = np.dtype([("latitude", "<f8"), ("longitude", "<f8"), ("category", "<i4")])


def on_sphere(latitude: ArrayLike, longitude: ArrayLike) -> NDArray[np.float64]:
    """Points in metres from the Earth's centre, where distance has no seam at the poles or the date line."""
    north, east = np.radians(latitude), np.radians(longitude)
    axes = [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
    return np.asarray(EARTH_RADIUS_METRES * np.stack(axes, axis=-1))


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
        index = self._index
        return np.fromiter((index.get(each, -1) for each in ids), np.int32, len(ids))

    def match(self, ids: Any, latitude: ArrayLike, longitude: ArrayLike) -> NDArray[np.int32]:
        """Each row's place, from that row alone: by id, else the nearest within the radius, else -1."""
        return self.fill_by_position(self.find(ids), latitude, longitude)

    def fill_by_position(
        self, place: NDArray[np.int32], latitude: ArrayLike, longitude: ArrayLike
    ) -> NDArray[np.int32]:
        """Replace each -1 in `place` by the nearest place within the radius, if there is one."""
        north, east = np.asarray(latitude, float), np.asarray(longitude, float)
        rows = np.flatnonzero((place < 0) & np.isfinite(north) & np.isfinite(east))
        # Even with no such row: building the tree takes time, which must not show that one user has one.
        tree, entries = self._tree
        nearest = tree.query(on_sphere(north[rows], east[rows]), distance_upper_bound=MATCH_RADIUS_METRES)[1]
        place[rows] = entries[nearest]
        return place

    @cached_property
    def _index(self) -> dict[str, int]:
        return dict(zip(self.ids.tolist(), range(len(self)), strict=True))

    @cached_property
    def _tree(self) -> tuple[Any, NDArray[np.intp]]:
        """With the place that each answer stands for. The last is -1, for none within the radius."""
        points = on_sphere(self.latitude, self.longitude)
        entries = thinned(points, _SAME_SPOT_METRES, 1)
        return sliding_midpoint_tree(points[entries]), np.append(entries, -1)

    def columns(self) -> dict[str, Any]:
        """The catalogue as `write_csv` takes it and the reader reads it."""
        columns = {"poi_id": self.ids, "latitude": self.latitude, "longitude": self.longitude}
        if self.categories:
            columns["category"] = np.array([*self.categories, ""], object)[self.category]
        return columns

    def pack(self) -> bytes:
        """A header, the numbers, then the ids and categories with NUL between them."""
        numbers = np.empty(len(self), _COLUMNS)
        for name in ("latitude", "longitude", "category"):
            numbers[name] = getattr(self, name)
        texts = "\0".join([*self.ids, *self.categories])
        packed = _HEADER.pack(_MAGIC, _VERSION, len(self)) + numbers.tobytes() + texts.encode()
        if len(packed) > MAX_PACKED_BYTES:
            raise InputError("the catalogue takes more than 1 GiB; shorten its ids")
        return packed

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Parse bytes that may come from anyone."""
        if len(packed) < _HEADER.size or not packed.startswith(_MAGIC):
            raise InputError("the job's public table is not a catalogue")
        _, version, count = _HEADER.unpack_from(packed)
        if version != _VERSION:
            raise InputError(f"the catalogue has format {version}; this release reads format {_VERSION}")
        if not 0 < count <= MAX_PLACES or len(packed) > MAX_PACKED_BYTES:
            raise InputError(f"a catalogue has 1 to {MAX_PLACES:,} places, in at most 1 GiB")
        try:
            numbers = np.frombuffer(packed, _COLUMNS, count, _HEADER.size)
            text = packed[_HEADER.size + numbers.nbytes :].decode()
        except ValueError:
            raise InputError("the catalogue is damaged") from None
        texts = text.split("\0", count + MAX_CATEGORIES)
        catalog = cls(
            np.array(texts[:count], object),
            numbers["latitude"].copy(),
            numbers["longitude"].copy(),
            numbers["category"].copy(),
            tuple(texts[count:]),
        )
        if len(texts) < count or not catalog._is_sound():
            raise InputError("the catalogue is damaged")
        return catalog

    def _is_sound(self) -> bool:
        lengths = np.fromiter(map(len, (*self.ids, *self.categories)), int)
        return bool(
            np.all((lengths > 0) & (lengths <= MAX_CELL_CHARACTERS))
            and len(set(self.ids)) == len(self)
            and len(set(self.categories)) == len(self.categories) <= MAX_CATEGORIES
            and np.all((np.abs(self.latitude) <= 90) & (np.abs(self.longitude) <= 180))
            and np.all((self.category >= -1) & (self.category < len(self.categories)))
        )
