"""The M5 competition's wide form: a row for each series, a column for each day, and a separate calendar."""

import re
from pathlib import Path

from fedkg.errors import InputError
from fedkg.tables.cells import Cells
from fedkg.tables.layout import Field, Layout
from fedkg.tables.limits import MAX_COLUMNS, MAX_ROWS
from fedkg.tables.options import ReadOptions
from fedkg.tables.source import open_table

_STATIC = {"store": "store_id", "state": "state_id", "department": "dept_id", "category": "cat_id"}
_EVENTS = {"event": "event_name_1", "event_type": "event_type_1"}
_STATES = ("ca", "tx", "wi")

WIDE = Layout(
    fields=(
        Field("series_id", "id item_id+store_id", joiner="_"),
        Field("unit", required=False, by_own_name=False),
        Field("d_1"),
    ),
    further=MAX_COLUMNS,
    growing=True,
)
_CALENDAR = Layout(fields=(Field("date"), Field("d")), further=100, max_rows=MAX_COLUMNS)

Calendar = dict[str, dict[str, str]]


def read_calendar(path: Path) -> Calendar:
    """Each day's row, by the name of that day's column."""
    with open_table(path, _CALENDAR, ReadOptions()) as cells:
        columns = {name: cells.written(name, cells.keep) for name in cells.titles}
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
    columns = {ours: cells.text(theirs) for ours, theirs in own.items() if theirs in cells}
    dated = {"date": "date", **_EVENTS, **{f"snap_{state}": f"snap_{state}" for state in _STATES}}
    lists = {ours: [calendar[day].get(theirs) for day in days] for ours, theirs in dated.items()}
    columns |= {ours: f"unnest(${ours}::varchar[])" for ours in ("date", *_EVENTS)}
    columns["sales"] = f"unnest([{', '.join(map(cells.text, days))}])"
    snaps = ", ".join(f"unnest($snap_{state}::varchar[])" for state in _STATES)
    columns["snap"] = f"[{snaps}][list_position({list(_STATES)}, lower({columns.get('state', 'null')}))]"
    cells.settle(columns={each.name: cells.titles[each.name] for each in WIDE.fields if each.name in cells})
    cells.reshape(columns, lists)
