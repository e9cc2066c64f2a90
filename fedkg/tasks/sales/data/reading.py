"""Reads sales, and the rows to forecast."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.cells import Cells
from fedkg.tables.dates import DAY, named_zone, read_clock, zone_offsets
from fedkg.tables.kinds import detect_kind
from fedkg.tables.names import key
from fedkg.tables.numbers import (
    parse_numbers,
    read_numbers,
    settle_decimal,
)
from fedkg.tables.options import Kind, ReadOptions
from fedkg.tables.schema import Field, Schema
from fedkg.tables.source import open_table
from fedkg.tasks.sales.common.calendar import TIME_GRIDS
from fedkg.tasks.sales.config import Frequency
from fedkg.tasks.sales.data import m5
from fedkg.tasks.sales.data.table import SalesTable, as_numbers

MAX_FURTHER_COLUMNS = 500

_STORES = ("store_id", "store", "store_nbr", "shop_id", "shop", "outlet")
_ITEMS = ("item_id", "item", "item_nbr", "sku", "product_id", "product", "family", "dept_id", "dept")
_SERIES = ("series", "unique_id", *(f"{a}+{b}" for a in _STORES for b in _ITEMS), *_STORES, *_ITEMS, "id")
_KEYS = (
    Field("series_id", " ".join(_SERIES)),
    Field("date", "ds sales_date order_date timestamp datetime period week_start day week month", joiner="-"),
    # A column that happens to be called "unit" is more likely to say "kg" than to name a privacy unit.
    Field("unit", required=False, by_own_name=False),
)
_SALES = Field(
    "sales",
    "daily_sales weekly_sales monthly_sales unit_sales units_sold num_sold y"
    " quantity qty units demand revenue",
)
SALES = Schema(
    fields=(*_KEYS, _SALES),
    further=MAX_FURTHER_COLUMNS,
    hint=lambda header: ", or use --preset m5 --calendar FILE" * ("d1" in map(key, header.names)),
)
FUTURE = Schema(fields=(*_KEYS, Field("sales", required=False)), further=MAX_FURTHER_COLUMNS, companion=True)


def read_sales(source: Any, options: ReadOptions, *, strict: bool) -> SalesTable:
    preset, calendar = getattr(options, "preset", None), getattr(options, "calendar", None)
    if preset not in (None, "m5"):
        raise InputError(f"--preset {preset} is not for sales")
    if (preset == "m5") != (calendar is not None):
        raise InputError("--preset m5 and --calendar FILE go together")
    days = m5.read_calendar(Path(calendar)) if calendar else {}
    with open_table(source, m5.WIDE if preset else SALES, options, strict=strict) as cells:
        if calendar:
            m5.lengthen(cells, days)
            cells.settle(calendar=str(Path(calendar).absolute()))
        return _read(cells, future=False)


def read_future(source: Any, options: ReadOptions | None = None) -> SalesTable:
    """The rows to forecast. `sales` is all blank, and `dates` holds the dates as they were written."""
    with open_table(source, FUTURE, options or ReadOptions()) as cells:
        return _read(cells, future=True)


def _read(cells: Cells, *, future: bool) -> SalesTable:
    cells.key_columns = ("series_id", "date")
    series, owner = cells.texts("series_id")
    units, unit = cells.texts("unit")
    dated = _days(cells)
    blanks = {"series_id": owner < 0, "date": np.isnan(dated)} | (
        {"unit": unit < 0} if "unit" in cells else {}
    )
    for name, blank in blanks.items():
        if future:
            cells.refuse(blank, name, "is blank")
        cells.require(blank, name)
    further = sorted(name for name in cells.titles if name not in ("series_id", "date", "sales", "unit"))
    kinds = {name: cells.options.kinds.get(name) or _kind(cells, name) for name in further}
    cells.settle(kinds=kinds)
    numeric = [name for name in further if kinds[name] == "number"]
    labels = [name for name in further if kinds[name] == "text"]
    privacy_unit = unit if "unit" in cells else owner
    settle_decimal(cells, numeric if future else ["sales", *numeric], labels, privacy_unit)
    sales = np.full(len(cells), np.nan) if future else read_numbers(cells, "sales")
    numbers = {name: _further_numbers(cells, name) for name in numeric}
    texts = {name: cells.texts(name) for name in further}
    group = owner.astype(np.int64) * (len(units) + 1) + unit + 1
    day = np.nan_to_num(dated).astype(np.int32)
    rows = np.flatnonzero(cells.keep)
    rows = rows[np.lexsort((day[rows], group[rows]))]
    frequency = getattr(cells.options, "frequency", None)
    if not frequency:
        frequency = _frequency(group[rows], day[rows], privacy_unit[rows]) if cells.strict else "daily"
    cells.settle(frequency=frequency)
    values = [sales, *(codes for _, codes in texts.values())]
    rows = _without_repeats(cells, rows, group, day, frequency, values)
    written = {
        name: np.append(words, np.array([""], object))[codes[rows]] for name, (words, codes) in texts.items()
    }
    if not future:
        cells.note(np.isnan(sales), "blank sales")
        cells.note(sales < 0, "negative sales")
    firsts = np.flatnonzero(np.diff(group[rows], prepend=-1))
    _refuse_shared_series(cells, owner, rows[firsts])
    return SalesTable(
        series=series[owner[rows[firsts]]],
        starts=np.append(firsts, len(rows)),
        day=day[rows],
        sales=sales[rows],
        numbers={name: values[rows] for name, values in numbers.items()},
        texts={name: written[name] for name in labels},
        written={name: written[name] for name in numeric},
        frequency=frequency,
        unit=units[unit[rows[firsts]]] if "unit" in cells else None,
        dates=cells.written("date")[rows] if future else None,
        options=cells.options,
        stats=cells.stats,
    )


def _further_numbers(cells: Cells, name: str) -> NDArray[np.float64]:
    """Unless strict, what a column of labels would give, since other units' cells decided the type."""
    if cells.strict:
        return read_numbers(cells, name, f" (if the column holds labels, use --text {name})")
    numbers = parse_numbers(cells, name)
    if (unreadable := np.isinf(numbers)).any():
        words, codes = cells.texts(name)
        numbers[unreadable] = as_numbers(np.append(words, "")[codes[unreadable]], cells.options.decimal)
        cells.note(unreadable & np.isnan(numbers), f"unreadable {name}, taken as blank")
    return numbers


def _days(cells: Cells) -> NDArray[np.float64]:
    """The date as written; or, for an instant, the date in `--timezone` if that is given."""
    clock, offset = read_clock(cells, "date")
    if cells.options.timezone:
        instants = ~np.isnan(clock + offset)
        utc = (clock - offset)[instants]
        clock[instants] = utc + zone_offsets(named_zone(cells.options.timezone), utc, local=False)
    cells.note(clock % DAY > 0, "time of day ignored")
    return clock // DAY


def _kind(cells: Cells, name: str) -> Kind:
    id_columns = [part for each in ("series_id", "unit") for part in cells.titles.get(each, "").split("+")]
    return "text" if cells.titles[name] in id_columns else detect_kind(cells, name)


def _frequency(group: NDArray[np.int64], day: NDArray[np.int32], unit: NDArray[np.int32]) -> Frequency:
    """The frequency that the gaps between dates show. It is refused if one unit's gaps decide it."""
    steps = (np.diff(group) == 0) & (np.diff(day) > 0)
    gaps = np.diff(day)[steps]
    same_month, same_week = (
        np.diff(TIME_GRIDS[each].period(day))[steps] == 0 for each in ("monthly", "weekly")
    )
    tests = (gaps > 0, same_month | (gaps < 25), same_week, gaps % 7 == 0)
    counts = np.array([np.bincount(unit[1:][steps], test) for test in tests])
    # The first column counts all the gaps, and each other one leaves out a unit's.
    total, not_monthly, not_weekly, whole_weeks = counts.sum(1, keepdims=True) - np.c_[np.zeros(4), counts]
    weekly = (not_weekly == 0) & (whole_weeks >= 0.9 * total)
    found = np.where(not_monthly == 0, "monthly", np.where(weekly, "weekly", "daily"))[total > 0].tolist()
    if len(set(found)) > 1:
        raise InputError(
            f"one series makes the dates look {found[0]}, and the others {min(set(found) - {found[0]})};"
            " say which with --frequency"
        )
    return found[0] if found else "daily"


def _without_repeats(
    cells: Cells,
    rows: NDArray[np.intp],
    group: NDArray[np.int64],
    day: NDArray[np.int32],
    frequency: Frequency,
    values: list[NDArray[Any]],
) -> NDArray[np.intp]:
    """Of sorted rows for one period, unless strict, one stays if all are equal, and otherwise none."""
    repeats = np.zeros(len(rows), bool)
    repeats[1:] = (np.diff(group[rows]) == 0) & (np.diff(TIME_GRIDS[frequency].period(day[rows])) == 0)
    if not repeats.any():
        return rows
    later = np.flatnonzero(repeats)
    if cells.strict:
        row = int(rows[later[0]])
        raise InputError(
            f"series {cells.cell('series_id', row)} has a duplicate {frequency} row for the date"
            f" {cells.cell('date', row)}; if several columns make up a series, use --column series_id=A+B"
        )
    differs = np.zeros(len(later), bool)
    for column in (day, *values):
        one, other = column[rows[later]], column[rows[later - 1]]
        differs |= (one != other) & ((one == one) | (other == other))
    run = np.cumsum(~repeats)
    for reason, chosen in (
        ("conflicting duplicate", np.isin(run, run[later[differs]])),
        ("duplicate", repeats),
    ):
        cells.set_aside(np.isin(np.arange(len(cells)), rows[chosen]), reason)
    return rows[cells.keep[rows]]


def _refuse_shared_series(cells: Cells, owner: NDArray[np.int32], firsts: NDArray[np.intp]) -> None:
    """A series belongs to one unit. Unless strict, each unit simply keeps its own rows of it."""
    shared = firsts[1:][np.diff(owner[firsts]) == 0]
    if cells.strict and len(shared):
        raise InputError(f"series {cells.cell('series_id', int(shared[0]))} is in more than one privacy unit")
