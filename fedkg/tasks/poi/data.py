"""Check-ins, from a file to privacy units."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.tasks.interface import Context
from fedkg.tasks.poi import reading
from fedkg.tasks.poi.catalog import Catalog
from fedkg.tasks.poi.check_ins import CheckIns
from fedkg.unit import Unit


def read(source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> CheckIns:
    return reading.read_check_ins(source, options or ReadOptions(), strict=strict)


def describe(table: CheckIns, public: Catalog | None = None) -> dict[str, Any]:
    return {"rows": table.tally.rows, "units": len(table.users), "first": None, "last": None}


def without(table: CheckIns, forgotten: Callable[[str], bool]) -> CheckIns:
    gone = np.fromiter(map(forgotten, table.users), bool, len(table.users))
    return table.select(~gone[table.user]).compact() if gone.any() else table


def pack_public(source: Any, options: ReadOptions | None = None) -> bytes:
    if source is None:
        raise InputError("a poi job needs a catalogue of places: poi_id, latitude, longitude")
    return reading.read_catalog(source, options or ReadOptions()).pack()


def open_public(packed: bytes) -> Catalog:
    return Catalog.unpack(packed)


def suggest_settings(tables: Iterable[CheckIns], given: Mapping[str, Any]) -> dict[str, Any]:
    return dict(given)


def units(table: CheckIns, context: Context) -> Iterator[Unit]:
    place = table.match(context.public)
    for user, start, end in zip(table.users, table.starts[:-1], table.starts[1:], strict=True):
        rows = slice(start, end)
        yield Unit(
            user,
            {
                "time": table.time[rows],
                "utc_offset": table.utc_offset[rows],
                "latitude": table.latitude[rows],
                "longitude": table.longitude[rows],
                "place": place[rows],
                "own_place": _by_first_visit(table.place[rows]),
            },
        )


def _by_first_visit(place: NDArray[np.int32]) -> NDArray[np.int32]:
    """Renumber one user's places, since the silo's codes depend on where everyone else has been."""
    seen: dict[int, int] = {}
    return np.array([seen.setdefault(each, len(seen)) for each in place.tolist()], np.int32)
