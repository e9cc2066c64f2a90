"""Reads check-ins, requests and catalogues."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts, commonest, drop_unused, number_texts
from fedkg.tables.cells import Cells
from fedkg.tables.dates import LATEST
from fedkg.tables.geo import read_points
from fedkg.tables.names import key, same_column, shown, snake_case
from fedkg.tables.numbers import read_numbers, settle_decimal
from fedkg.tables.options import ReadOptions
from fedkg.tables.schema import Field, Schema
from fedkg.tables.source import open_table
from fedkg.tasks.poi.common.catalog import MAX_CATEGORIES, MAX_PLACES, Catalog
from fedkg.tasks.poi.data.check_ins import CheckIns, Requests
from fedkg.tasks.poi.data.timestamps import read_times

_log = logging.getLogger(__name__)

Floats = NDArray[np.float64]

_USER = Field("user_id", "user uid customer_id customer member_id member visitor_id visitor person_id")
_PLACE = Field(
    "poi_id",
    "venue_id place_id location_id loc_id spot_id business_id poi venue place location item_id:token",
)
_TIME = Field(
    "timestamp",
    "utc_timestamp timestamp_utc utc_time time_utc datetime_utc checkin_time checkin_at visit_time visited_at"
    " datetime event_time created_at ts date+time local_time local_timestamp time checkin_date date"
    " started_at tracked_at",
    joiner=" ",
)
_OFFSET = Field(
    "tz_offset_min", "timezone_offset tz_offset utc_offset_min utc_offset timezone tz", required=False
)
_POSITION = (
    Field("latitude", "lat venue_lat poi_lat", required=False),
    Field("longitude", "lon lng long venue_lon venue_lng poi_lon", required=False),
    Field("geometry", "geom the_geom wkb_geometry geometry_wkt wkt wkb", required=False),
)
_CATEGORY = Field(
    "category",
    "venue_category venue_category_name category_name poi_category poi_catname place_category amenity",
    required=False,
)
CHECK_INS = Schema(
    fields=(_USER, _PLACE, _TIME, *_POSITION, _CATEGORY, _OFFSET),
    hint=lambda header: (
        "" if header.found else f", or for a file with no header use --preset {'|'.join(_PRESETS)}"
    ),
)
_FOURSQUARE = ("user_id", "poi_id", "category_id", "category", "lat", "lon", "tz_offset", "utc_time")
_PRESETS: dict[str, Schema] = {
    "foursquare": replace(CHECK_INS, header=_FOURSQUARE, encoding="latin-1"),
    "snap": replace(CHECK_INS, header=("user_id", "utc_time", "latitude", "longitude", "poi_id")),
}
REQUESTS = Schema(fields=(_USER, _TIME, *_POSITION, _OFFSET), companion=True)
CATALOG = Schema(
    fields=(
        replace(_PLACE, aliases=f"id osm_id {_PLACE.aliases} fsq_place_id fsq_id"),
        *_POSITION,
        _CATEGORY,
    ),
    companion=True,
    max_rows=MAX_PLACES,
)
_FOR_CATALOG = "catalog_"
"""As in `--column catalog.poi_id=Number`."""


def check_in_schema(options: ReadOptions) -> Schema:
    if (preset := getattr(options, "preset", None)) and preset not in _PRESETS:
        raise InputError(f"--preset {preset} is not for check-ins")
    return _PRESETS[preset] if preset else CHECK_INS


def read_check_ins(source: Any, options: ReadOptions, *, strict: bool) -> CheckIns:
    columns = {
        ours: theirs
        for ours, theirs in options.columns.items()
        if not snake_case(ours).startswith(_FOR_CATALOG)
    }
    options = options.model_copy(update={"columns": columns})
    with open_table(source, check_in_schema(options), options, strict=strict) as cells:
        cells.key_columns = ("user_id",)
        cells.encode_together(["poi_id", "user_id", "category"])
        users, user = _ids(cells, "user_id")
        place_ids, place = _ids(cells, "poi_id")
        categories, category = _categories(cells)
        latitude, longitude = _positions(cells, options)
        if strict and not _has_positions(cells) and cells.stats.ignored_columns:
            _log.warning("the check-ins are matched to the catalogue by id alone: %s", _no_positions(cells))
        time, offset = read_times(cells)
        cells.require(np.isnan(time), "timestamp")
        cells.release()
        # One user at one place at one time is one check-in.
        rank, first, span = _by_user_and_time(user, time, cells.keep)
        del user, time
        # Not by spelling, which other users' rows decide.
        meaning = number_texts([*(key(label) or label for label in categories), ""])[1][category]
        rows, rank = _first_of_each(
            cells, rank, [place, latitude, longitude, offset, meaning], 1, "duplicate"
        )
        del meaning
        cells.note(np.isnan(latitude), "unknown coordinates")
    starts = rank.searchsorted(np.arange(len(users) + 1) * span)
    present = np.diff(starts) > 0
    rank %= span
    rank += first
    # One at a time, so that only one column is ever held twice.
    offset = offset[rows]
    place = place[rows]
    latitude = latitude[rows]
    longitude = longitude[rows]
    category = category[rows]
    table = CheckIns(
        users=users[present],
        starts=np.append(starts[:-1][present], len(rows)),
        time=rank,
        utc_offset=offset,
        place=place,
        latitude=latitude,
        longitude=longitude,
        category=category,
        place_ids=place_ids,
        categories=tuple(categories),
        options=cells.options,
        stats=cells.stats,
    )
    return table.compact() if cells.stats.set_aside else table


def read_requests(source: Any, options: ReadOptions | None = None) -> Requests:
    options = options or ReadOptions()
    with open_table(source, REQUESTS, options) as cells:
        users, user = cells.texts("user_id")
        cells.refuse(user < 0, "user_id", "is blank")
        time, offset = read_times(cells)
        cells.refuse(np.isnan(time), "timestamp", "is blank")
        latitude, longitude = _positions(cells, options)
        return Requests(
            user_id=users[user],
            timestamp=cells.written("timestamp"),
            time=time.astype(np.int64),
            utc_offset=offset,
            latitude=latitude,
            longitude=longitude,
        )


def read_catalog(source: Any, options: ReadOptions) -> Catalog:
    return _read_catalog(source, options)[0]


def beside_catalog(source: Any, options: ReadOptions) -> ReadOptions:
    """The options for check-ins, which need not have a column that `--column` names and the catalogue has."""
    given = {snake_case(ours): theirs for ours, theirs in options.columns.items()}
    if not given.keys() & {each.name for each in CATALOG.fields}:
        return options
    titles = _read_catalog(source, options)[1]
    found = frozenset(ours for ours in given if same_column(given[ours], titles.get(ours, "")))
    return options.model_copy(update={"found_elsewhere": found})


def _read_catalog(source: Any, options: ReadOptions) -> tuple[Catalog, dict[str, str]]:
    """With its names for the columns."""
    given = {snake_case(ours): theirs for ours, theirs in options.columns.items()}
    own = {n.removeprefix(_FOR_CATALOG): theirs for n, theirs in given.items() if n.startswith(_FOR_CATALOG)}
    options = options.model_copy(update={"columns": given | own})
    with open_table(source, CATALOG, options) as cells:
        for ours, theirs in own.items():
            if not same_column(theirs, cells.titles.get(ours, "")):
                raise InputError(
                    f"--column catalog.{ours}: the catalogue has no {ours} named {shown(theirs)}"
                )
        if not _has_positions(cells):
            raise InputError(_no_positions(cells))
        ids, place = _ids(cells, "poi_id")
        categories, category = _categories(cells)
        latitude, longitude = _positions(cells, options)
        cells.set_aside(np.isnan(latitude), "unknown coordinates")
        details: list[NDArray[Any]] = [latitude, longitude, category]
        rows, _ = _first_of_each(cells, place.astype(np.int64), details, 0, "place listed again")
        if not len(rows):
            raise InputError("the catalogue has no place with known coordinates")
    categories, category = drop_unused(categories, category[rows])
    return Catalog(
        ids[place[rows]], latitude[rows], longitude[rows], category, tuple(categories)
    ), cells.titles


def _ids(cells: Cells, name: str) -> tuple[Texts, NDArray[np.int32]]:
    ids, codes = cells.texts(name)
    cells.require(codes < 0, name)
    return ids, codes


def _categories(cells: Cells) -> tuple[Texts, NDArray[np.int32]]:
    """Labels that differ only in letter case, accents or punctuation are one, spelt as most rows spell it."""
    labels, codes = cells.texts("category")
    if cells.strict and len(labels) > MAX_CATEGORIES:
        raise InputError(f"more than {MAX_CATEGORIES:,} categories")
    meanings, meaning = number_texts(key(label) or label for label in labels)
    if len(meanings) == len(labels):
        return labels, codes
    named = codes[codes >= 0]
    usual = np.append(commonest(meaning[named], named)[meaning], -1).astype(np.int32)[codes]
    cells.note(usual != codes, "category spelt another way")
    return drop_unused(labels, usual)


def _has_positions(cells: Cells) -> bool:
    return any(each.name in cells for each in _POSITION)


def _no_positions(cells: Cells) -> str:
    lacking = [name for name in ("latitude", "longitude") if name not in cells]
    has = ", ".join(map(shown, [*cells.titles.values(), *cells.stats.ignored_columns][:12]))
    points = ", or a column of points with --column geometry=YOURS" * (len(lacking) == 2)
    return f"no column {' or '.join(lacking)} among {has}; name it with --column {lacking[0]}=YOURS{points}"


def _positions(cells: Cells, given: ReadOptions) -> tuple[Floats, Floats]:
    """From the two columns, or else from the geometry. Only what is used is registered."""
    axes = [name for name in ("latitude", "longitude") if name in cells]
    by_points = "geometry" in cells and (len(axes) < 2 or "geometry" in map(snake_case, given.columns))
    unused = axes if by_points else ["geometry"]
    cells.settle(columns={ours: title for ours, title in cells.options.columns.items() if ours not in unused})
    settle_decimal(cells, [] if by_points else axes)
    if by_points:
        north, east = read_points(cells, "geometry")
        order = "is not a longitude and then a latitude, in degrees; convert it to WGS 84 (EPSG:4326)"
        cells.refuse((np.abs(north) > 90) | (np.abs(east) > 180), "geometry", order)
    elif len(axes) == 2:
        north, east = read_numbers(cells, "latitude"), read_numbers(cells, "longitude")
        swapped = "is not within -90 to 90; are the coordinates swapped?"
        cells.refuse((north < -90) | (north > 90), "latitude", swapped)
        cells.refuse((east < -180) | (east > 180), "longitude", "is not within -180 to 180")
    elif axes:
        raise InputError(_no_positions(cells))
    else:
        north, east = np.full((2, len(cells)), np.nan)
    unknown = np.isnan(north) | np.isnan(east) | ((north == east) & ((north == 0) | (north == -1)))
    north[unknown] = east[unknown] = np.nan
    return north, east


def _by_user_and_time(
    user: NDArray[np.int32], time: Floats, keep: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], int, int]:
    """Each row's `user * span + time - first`; then `first` and `span`."""
    first = int(time.min(initial=LATEST, where=keep))
    span = int(time.max(initial=first, where=keep)) - first + 1
    return user * np.int64(span) + np.where(keep, time - first, 0).astype(np.int64), first, span


def _first_of_each(
    cells: Cells, rank: NDArray[np.int64], details: list[NDArray[Any]], identifying: int, reason: str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows and their ranks, by rank and details, less those that repeat a rank and its first details.

    Which repeat stays depends on the repeats' own content, and never on their order in the file.
    `rank` is overwritten.
    """
    rank[~cells.keep] = rank.max(initial=0) + 1
    rows = rank.argsort()[: np.count_nonzero(cells.keep)]
    rank = rank[rows]
    same = np.flatnonzero(rank[1:] == rank[:-1])
    tied = np.union1d(same, same + 1)
    rows[tied] = rows[tied][np.lexsort([*(each[rows[tied]] for each in details[::-1]), rank[tied]])]
    for detail in details[:identifying]:
        same = same[detail[rows[same]] == detail[rows[same + 1]]]
    if not len(same):
        return rows, rank
    repeats = np.zeros(len(cells), bool)
    repeats[rows[same + 1]] = True
    cells.set_aside(repeats, reason)
    return np.delete(rows, same + 1), np.delete(rank, same + 1)
