"""Check-ins, from a file to privacy units."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.task.context import Context
from fedkg.task.units import NamedColumns, Rows, Units, UnitSpans
from fedkg.tasks.poi.common.catalog import Catalog, on_sphere
from fedkg.tasks.poi.data import reading
from fedkg.tasks.poi.data.check_ins import CheckIns


def read(source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> CheckIns:
    return reading.read_check_ins(source, options or ReadOptions(), strict=strict)


def describe(table: CheckIns, public: Catalog | None = None) -> dict[str, Any]:
    first, last = (
        f"{np.datetime64(int(end(table.time)), 's')}Z" if len(table) else None for end in (np.min, np.max)
    )
    noted = {
        "places with several coordinates": _moving_places(table),
        "local time unknown (see --timezone)": int(np.isnan(table.utc_offset).sum()),
    }
    facts = {
        "rows": table.stats.rows,
        "kept": len(table),
        "units": len(table.users),
        "places": len(table.place_ids),
        "categories": len(table.categories),
        "first": first,
        "last": last,
    } | table.stats.summary(table.options, noted)
    return facts if public is None else facts | {"catalog": _matching(table, public)}


def _moving_places(table: CheckIns) -> int:
    known = ~np.isnan(table.latitude)
    place = table.place[known]
    moves = np.zeros(len(table.place_ids), bool)
    for axis in (table.latitude[known], table.longitude[known]):
        one_of_them = np.zeros(len(moves))
        one_of_them[place] = axis
        moves[place[axis != one_of_them[place]]] = True
    return int(moves.sum())


def _matching(table: CheckIns, catalog: Catalog) -> dict[str, Any]:
    place = table.match(catalog)
    by_id = catalog.find(table.place_ids)[table.place] >= 0
    listed = on_sphere(catalog.latitude, catalog.longitude)[place[by_id]]
    apart = np.linalg.norm(on_sphere(table.latitude[by_id], table.longitude[by_id]) - listed, axis=1)
    return {
        "places": len(catalog),
        "match_rate": round(float(np.mean(place >= 0)), 4) if len(table) else None,
        "rows_by_id": int(by_id.sum()),
        "rows_by_position": int(np.sum(place[~by_id] >= 0)),
        "rows_unmatched": int(np.sum(place < 0)),
        # Many of these mean that the silo's ids only happen to look like the catalogue's.
        "rows_by_id_over_1_km_away": int(np.sum(apart > 1000)),
    }


def without(table: CheckIns, forgotten: Callable[[str], bool]) -> CheckIns:
    gone = np.fromiter(map(forgotten, table.users), bool, len(table.users))
    return table.select(~gone[table.user]).compact() if gone.any() else table


def within(table: CheckIns, start: float, end: float) -> CheckIns:
    return table.select((start <= table.time) & (table.time < end)).compact()


def unit_spans(table: CheckIns) -> UnitSpans:
    first, last = table.time[table.starts[:-1]], table.time[table.starts[1:] - 1]
    return UnitSpans(
        table.users.tolist(), first.astype(np.float64), last.astype(np.float64), np.diff(table.starts)
    )


def named_columns(table: CheckIns) -> NamedColumns:
    columns: dict[str, Callable[[], NDArray[Any]]] = {
        "poi_id": lambda: table.place_ids[table.place],
        "timestamp": lambda: table.time + np.nan_to_num(table.utc_offset).astype(np.float64),
        "latitude": lambda: table.latitude,
        "longitude": lambda: table.longitude,
        "category": lambda: table.category_names,
    }
    return NamedColumns(
        ids=table.users.tolist(), unit=table.user, column=lambda name, _: columns[name](), by_key=["category"]
    )


def pack_public(source: Any, options: ReadOptions | None = None) -> bytes:
    if source is None:
        raise InputError("a poi job needs a catalogue of places: poi_id, latitude, longitude")
    return reading.read_catalog(source, options or ReadOptions()).pack()


def units(table: CheckIns, context: Context) -> Units:
    place = table.match(context.public)

    def rows_of(user: int) -> Rows:
        rows = slice(table.starts[user], table.starts[user + 1])
        return {
            "time": table.time[rows],
            "utc_offset": table.utc_offset[rows],
            "latitude": table.latitude[rows],
            "longitude": table.longitude[rows],
            "place": place[rows],
            "own_place": _by_first_visit(table.place[rows]),
        }

    return Units(table.users.tolist(), rows_of)


def _by_first_visit(place: NDArray[np.int32]) -> NDArray[np.int32]:
    """Renumber one user's places, since the silo's codes depend on where everyone else has been."""
    seen: dict[int, int] = {}
    return np.array([seen.setdefault(each, len(seen)) for each in place.tolist()], np.int32)
