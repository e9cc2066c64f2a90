"""The M5 competition's wide form: a row for each series, a column for each day, and a separate calendar."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedkg.errors import InputError
from fedkg.tables.cells import Cells
from fedkg.tables.limits import MAX_COLUMNS, MAX_ROWS
from fedkg.tables.options import ReadOptions
from fedkg.tables.schema import Field, Schema
from fedkg.tables.source import open_table

_STATIC = {"store": "store_id", "state": "state_id", "department": "dept_id", "category": "cat_id"}
_EVENTS = {"event": "event_name_1", "event_type": "event_type_1"}

WIDE = Schema(
    fields=(
        Field("series_id", "id item_id+store_id", joiner="_"),
        Field("unit", required=False, by_own_name=False),
        Field("d_1"),
    ),
    further=MAX_COLUMNS,
    growing=True,
)
_CALENDAR = Schema(fields=(Field("date"), Field("d")), further=100, max_rows=MAX_COLUMNS)

Calendar = dict[str, dict[str, str]]


def read_calendar(path: Path) -> Calendar:
    """Each day's row, by the name of that day's column."""
    with open_table(path, _CALENDAR, ReadOptions()) as cells:
        columns = {name: cells.written(name) for name in cells.titles}
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return {row["d"].strip().lower(): row for row in rows}


def lengthen(cells: Cells, calendar: Calendar) -> None:
    """Turn the table into one row for each series and day."""
    days = [name for name in cells.titles if re.fullmatch(r"d_\d+", name)]
    if unknown := [day for day in days if day not in calendar]:
        raise InputError(f"the calendar has no date for {unknown[0]}")
    if cells.strict and len(cells) * len(days) > MAX_ROWS:
        raise InputError(f"more than {MAX_ROWS:,} rows once each day has its own")
    own = {"series_id": "series_id", "unit": "unit", **_STATIC}
    columns = {ours: cells.encoded(theirs) for ours, theirs in own.items() if theirs in cells}
    state = cells.written("state_id") if "state_id" in cells else np.full(len(cells), "")
    states, state = np.unique([each.lower() for each in state], return_inverse=True)
    day = np.repeat(np.arange(len(days), dtype=np.int32), len(cells))

    def by_day(titles: list[str], codes: Any) -> tuple[Any, Any]:
        values = [calendar[each].get(title, "") for title in titles for each in days]
        return (pa.array(values, "large_string"), codes)

    cells.settle(columns={each.name: cells.titles[each.name] for each in WIDE.fields if each.name in cells})
    cells.columns = {
        **{ours: (values, np.tile(codes, len(days))) for ours, (values, codes) in columns.items()},
        **{ours: by_day([theirs], day) for ours, theirs in {"date": "date", **_EVENTS}.items()},
        "snap": by_day([f"snap_{each}" for each in states], np.tile(state, len(days)) * len(days) + day),
        "sales": pa.chunked_array(
            [part for each in days for part in cells.text(each).chunks], "large_string"
        ),
    }
    cells.stats.rows += len(day) - len(cells)
    cells.titles, cells.keep = {ours: ours for ours in cells.columns}, np.ones(len(day), bool)
