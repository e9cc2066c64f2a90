"""When a check-in took place, and what the local clock showed. docs/data.md has the rules as a table."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.service.names import find_zone
from fedkg.tables.cells import Cells
from fedkg.tables.dates import MAX_OFFSET, named_zone, read_clock, zone_offsets
from fedkg.tables.names import key
from fedkg.tables.numbers import parse_number

_BATCH_ROWS = 1 << 22


def read_times(cells: Cells) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """Each row's time in UTC, and its local offset or NaN."""
    time, offset = read_clock(cells, "timestamp")
    title = key(cells.titles["timestamp"])
    if "utc" in title:
        offset[np.isnan(offset)] = 0
    elif "local" in title:
        # Some programs stamp +00:00 on a local time.
        offset[offset == 0] = np.nan
    unzoned, timed = np.isnan(offset), ~np.isnan(time)
    np.subtract(time, offset, out=time, where=~unzoned)
    # UTC says nothing about the local clock.
    offset[offset == 0] = np.nan
    local = np.zeros(len(cells), bool)
    for rows, zone in _zones(cells, timed):
        # Beside an offset in minutes, a time with no zone is UTC by custom. Beside a zone's name it is local.
        local[rows] = unzoned[rows] & ("local" in title or not isinstance(zone, float))
        for part, is_local in ((rows[local[rows]], True), (rows[~local[rows]], False)):
            offset[part] = zone if isinstance(zone, float) else zone_offsets(zone, time[part], local=is_local)
    np.subtract(time, offset, out=time, where=local)
    cells.note(unzoned & ~local & timed, "time with no zone, taken as UTC (see --timezone)")
    return time, offset


def _zones(cells: Cells, timed: NDArray[np.bool_]) -> Iterator[tuple[NDArray[np.intp], Any]]:
    """Groups of rows, each with its offset in seconds or its zone: the row's own, or else `--timezone`."""
    default = named_zone(cells.options.timezone) if cells.options.timezone else None
    if "tz_offset_min" not in cells and not default:
        return
    texts, codes = cells.texts("tz_offset_min")
    zones = [*map(_zone, texts), math.nan]
    unreadable = np.array([zone == math.inf for zone in zones])
    cells.refuse(
        unreadable[codes], "tz_offset_min", "is neither minutes ahead of UTC, nor like +05:30, nor a zone"
    )
    zones = [default if zone != zone else zone for zone in zones]
    for start in range(0, len(cells), _BATCH_ROWS):
        rows = (
            np.flatnonzero(timed[start : start + _BATCH_ROWS] & cells.keep[start : start + _BATCH_ROWS])
            + start
        )
        rows = rows[codes[rows].argsort()]
        for group in np.split(rows, np.flatnonzero(np.diff(codes[rows])) + 1):
            if len(group) and (zone := zones[codes[group[0]]]) is not None:
                yield group, zone


def _zone(text: str) -> Any:
    """An offset in seconds (NaN if blank, infinite if unreadable), or a zone."""
    if clock := re.fullmatch(r"([+-])(\d\d):?(\d\d)", text):
        minutes = float(int(clock[2]) * 60 + int(clock[3])) * (-1 if clock[1] == "-" else 1)
    else:
        minutes = parse_number(text.replace(",", "."), ".")
    # Real offsets are whole quarter hours, which also shows up a column of hours.
    if math.isnan(minutes) or (abs(minutes) * 60 <= MAX_OFFSET and minutes % 15 == 0):
        return minutes * 60
    return find_zone(text) or math.inf
