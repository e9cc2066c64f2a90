"""Points in GeoJSON, GeoParquet, WKT and WKB. All of them put longitude first.

A geometry stays one cell, so that a row's position depends on that row alone.
"""

import json
import math
import re
import struct
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.cells import Cells
from fedkg.tables.names import key, shown
from fedkg.tables.numbers import BLANKS
from fedkg.tables.typed import spell, text_array

_WGS_84 = re.compile(r"(?i)(.*[:/])?(CRS84h?|4326|4979|0)|")
"""Names of longitude and latitude in degrees. 0 and the empty name stand for an unstated system."""
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan"
_WKT_POINT = re.compile(
    rf"point\s*z?m?\s*(?:empty|\(\s*({_NUMBER})\s+({_NUMBER})(?:\s+(?:{_NUMBER})){{0,2}}\s*\))"
)
_HEX = re.compile(r"(?:\\x|0x)?(0[01](?:[0-9a-f]{2})+)")
_EWKB_HAS_SRID = 0x20000000
_OTHER_SYSTEM = "is not in longitude and latitude; convert it to WGS 84 (EPSG:4326)"
_NOT_GEOJSON = "JSON that is cut off or is not GeoJSON; save the table as CSV or Parquet"
_NO_POINT = "is not a point like POINT (8.54 47.37); for areas and lines, export their centroids"


def read_points(cells: Cells, name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each row's latitude and longitude, or NaN where it has no geometry."""
    values, codes = cells.encoded(name)
    parsed = [_point(each) for each in values.cast("large_binary").to_pylist()]
    for fault in (_OTHER_SYSTEM, _NO_POINT):
        cells.refuse(np.array([each == fault for each in parsed], bool)[codes], name, fault)
    points = [(math.nan, math.nan) if isinstance(each, str) else each for each in parsed]
    east, north = np.array(points, float).reshape(-1, 2).T + 0.0
    return north[codes], east[codes]


def _point(cell: bytes) -> tuple[float, float] | str:
    """x and y, or what is wrong with the cell."""
    if cell.startswith((b"\0", b"\1")):
        return _wkb_point(cell)
    if (text := cell.decode(errors="replace").strip().lower()) in BLANKS:
        return math.nan, math.nan
    if digits := _HEX.fullmatch(text):
        return _wkb_point(bytes.fromhex(digits[1]))
    if text.startswith("srid="):
        system, _, text = text.removeprefix("srid=").partition(";")
        if not _WGS_84.fullmatch(system):
            return _OTHER_SYSTEM
    found = _WKT_POINT.fullmatch(text.strip())
    return (float(found[1] or "nan"), float(found[2] or "nan")) if found else _NO_POINT


def _wkb_point(cell: bytes) -> tuple[float, float] | str:
    """ISO WKB, where thousands in the type add dimensions, or PostGIS's EWKB, where high bits do."""
    order = "<" if cell[0] else ">"
    with suppress(struct.error):
        kind, system = struct.unpack_from(f"{order}II", cell, 1)
        if kind & _EWKB_HAS_SRID and not _WGS_84.fullmatch(str(system)):
            return _OTHER_SYSTEM
        if (kind & 0xFFFF) % 1000 == 1:
            return struct.unpack_from(f"{order}dd", cell, 9 if kind & _EWKB_HAS_SRID else 5)
    return _NO_POINT


def from_geoparquet(table: pa.Table, schema: Any) -> pa.Table:
    """The table, with each geometry cell saying what the file's metadata and Parquet `schema` say of it."""
    described = {
        column.path: json.loads(column.logical_type.to_json())
        for column in schema
        if column.logical_type.to_json().startswith(('{"Type": "Geometry"', '{"Type": "Geography"'))
    }
    try:
        described |= json.loads((table.schema.metadata or {}).get(b"geo", "{}")).get("columns", {})
        for at, name in enumerate(table.column_names):
            if name not in described:
                continue
            if not _WGS_84.fullmatch(system := _system_name(described[name].get("crs"))):
                table = table.set_column(at, name, text_array([f"SRID={system};..."] * len(table)))
            elif described[name].get("encoding") == "point":
                axes = (pc.struct_field(table[at], axis).to_pylist() for axis in "xy")
                texts = ("" if x is None else f"POINT ({x} {y})" for x, y in zip(*axes, strict=True))
                table = table.set_column(at, name, text_array(texts))
    except (ValueError, AttributeError, TypeError, KeyError):
        raise InputError("its GeoParquet metadata is damaged") from None
    return table


def _system_name(crs: Any) -> str:
    """From a name or from PROJJSON."""
    if isinstance(crs, str) and crs.startswith("{"):
        crs = json.loads(crs)
    if isinstance(crs, dict):
        return f"{crs['id']['authority']}:{crs['id']['code']}" if "id" in crs else crs.get("name", "?")
    return crs or ""


def is_json(start: bytes) -> bool:
    return bool(re.match(rb'(\xef\xbb\xbf)?[\s\x1e]*(\[\s*)?\{\s*"[^"]*"\s*:', start))


class Features:
    """A GeoJSON FeatureCollection, or one Feature a line. Properties are columns, beside `geometry`."""

    def __init__(self, text: str, decimal: str | None) -> None:
        self._decimal = decimal
        whole = text.replace("\x1e", "").lstrip("\ufeff")
        document = _parse(whole)
        if isinstance(document, dict) and document.get("type") != "Feature":
            features = _collection(document)
        else:
            features = (
                [document] if document else [_parse(line) for line in whole.split("\n") if line.strip()]
            )
        self.rows = [_row(each) for each in features]
        """None for anything that is not a feature."""
        if self.rows and not any(self.rows):
            raise InputError(_NOT_GEOJSON)

    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row or ()))

    def table(self, names: Iterable[str], wanted: Collection[str]) -> pa.Table:
        """Other columns stay empty, since a map's features have thousands of properties between them."""
        rows = [row for row in self.rows if row]
        blank = pa.nulls(len(rows))
        return pa.table(
            {
                name: text_array(spell(row.get(name), self._decimal) for row in rows)
                if name in wanted
                else blank
                for name in names
            }
        )


def _parse(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)


def _collection(document: dict[str, Any]) -> list[Any]:
    if not isinstance(features := document.get("features"), list):
        raise InputError(_NOT_GEOJSON)
    system = _member(_member(document, "crs"), "properties").get("name", "?" if document.get("crs") else "")
    if not _WGS_84.fullmatch(str(system)):
        raise InputError(f"the coordinate system {shown(str(system))} {_OTHER_SYSTEM}")
    return features


def _member(parent: dict[str, Any], name: str) -> dict[str, Any]:
    return found if isinstance(found := parent.get(name), dict) else {}


def _row(feature: Any) -> dict[str, Any] | None:
    if not isinstance(feature, dict) or feature.get("type") != "Feature":
        return None
    row, geometry = _member(feature, "properties"), _member(feature, "geometry")
    if "id" in feature and not any(key(name) == "id" for name in row if len(name) < 4):
        row["id"] = feature["id"]
    kind, position = geometry.get("type", ""), geometry.get("coordinates")
    if kind == "Point" and isinstance(position, list):
        kind = f"POINT ({' '.join(map(str, position))})" if position else ""
    return row | {"geometry": kind}
