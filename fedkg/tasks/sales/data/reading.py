"""Reads sales, and the rows to forecast."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.cells import Cells
from fedkg.tables.dates import DAY, read_clock
from fedkg.tables.layout import Field, Layout
from fedkg.tables.numbers import read_numbers, settle_decimal
from fedkg.tables.numerals import BLANKS, TRUTHS, parse_number
from fedkg.tables.options import Frequency, Kind, ReadOptions
from fedkg.tables.source import open_table
from fedkg.tables.zones import named_zone, zone_offsets
from fedkg.tasks.sales.common.calendar import TIME_GRIDS
from fedkg.tasks.sales.data import m5
from fedkg.tasks.sales.data.table import SalesTable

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
SALES = Layout(fields=(*_KEYS, _SALES), further=MAX_FURTHER_COLUMNS)
FUTURE = Layout(fields=(*_KEYS, Field("sales", required=False)), further=MAX_FURTHER_COLUMNS, companion=True)

_UNIT_OF_MEASURE = re.compile(r" [^\d\s]{1,4}$")
_PADDED_CODE = re.compile(r"0\d+")


def read_sales(source: Any, options: ReadOptions, *, strict: bool) -> SalesTable:
    with _open(source, options, strict) as cells:
        return _read(cells, future=False)


def read_future(source: Any, options: ReadOptions) -> SalesTable:
    with open_table(source, FUTURE, options) as cells:
        return _read(cells, future=True)


@contextmanager
def _open(source: Any, options: ReadOptions, strict: bool) -> Iterator[Cells]:
    if options.preset not in (None, "m5"):
        raise InputError(f"--preset {options.preset} is for check-ins")
    if (options.preset == "m5") != (options.calendar is not None):
        raise InputError("--preset m5 and --calendar FILE go together")
    calendar = m5.read_calendar(options.calendar) if options.calendar else None
    with open_table(source, SALES if calendar is None else m5.WIDE, options, strict=strict) as cells:
        if options.calendar and calendar is not None:
            m5.lengthen(cells, calendar)
            cells.settle(calendar=options.calendar.absolute())
        yield cells


def _read(cells: Cells, *, future: bool) -> SalesTable:
    cells.labels = ("series_id", "date")
    series, owner = cells.texts("series_id")
    units, unit = cells.texts("unit")
    day = _days(cells)
    blanks = {"series_id": owner < 0, "date": np.isnan(day)} | ({"unit": unit < 0} if "unit" in cells else {})
    for name, blank in blanks.items():
        if future:
            cells.refuse(blank, name, "is blank")
        cells.require(blank, name)
    further = sorted(name for name in cells.titles if name not in ("series_id", "date", "sales", "unit"))
    numeric = [name for name in further if cells.options.kinds.get(name) != "text"]
    settle_decimal(cells, numeric if future else ["sales", *numeric])
    sales = np.full(len(cells), np.nan) if future else read_numbers(cells, "sales")
    numbers, texts = _further_columns(cells, further)
    group = owner.astype(np.int64) * (len(units) + 1) + unit + 1
    rows = _in_order(
        cells, group, np.nan_to_num(day).astype(np.int32), [sales, *numbers.values(), *texts.values()]
    )
    if not future:
        cells.note(np.isnan(sales), "blank sales")
        cells.note(sales < 0, "negative sales")
    firsts = np.flatnonzero(np.diff(group[rows], prepend=-1))
    _refuse_shared_series(cells, owner, rows[firsts])
    assert cells.options.frequency
    return SalesTable(
        series=series[owner[rows[firsts]]],
        starts=np.append(firsts, len(rows)),
        day=day[rows].astype(np.int32),
        sales=sales[rows],
        numbers={name: values[rows] for name, values in numbers.items()},
        texts={name: values[rows] for name, values in texts.items()},
        frequency=cells.options.frequency,
        unit=units[unit[rows[firsts]]] if "unit" in cells else None,
        dates=np.array(cells.written("date", cells.keep), object)[rows] if future else None,
        options=cells.options,
        tally=cells.tally,
    )


def _days(cells: Cells) -> NDArray[np.float64]:
    """The date as written; or, for an instant, the date in `--timezone` if that is given."""
    clock, offset = read_clock(cells, "date")
    if cells.options.timezone:
        instants = ~np.isnan(clock + offset)
        utc = (clock - offset)[instants]
        clock[instants] = utc + zone_offsets(named_zone(cells.options.timezone), utc, local=False)
    cells.note(clock % DAY > 0, "time of day ignored")
    return clock // DAY


def _further_columns(cells: Cells, names: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    kinds = {name: cells.options.kinds.get(name) or _kind(cells, name) for name in names}
    cells.settle(kinds=kinds)
    numbers, texts = {}, {}
    for name, kind in kinds.items():
        if kind == "number":
            numbers[name] = read_numbers(cells, name, f" (if the column holds labels, use --text {name})")
        else:
            words, codes = cells.texts(name)
            texts[name] = np.append(words, np.array([""], object))[codes]
    return numbers, texts


def _kind(cells: Cells, name: str) -> Kind:
    """Numbers if most distinct values look like numbers, so that a typing error is refused."""
    id_columns = [part for each in ("series_id", "unit") for part in cells.titles.get(each, "").split("+")]
    if not cells.strict or cells.titles[name] in id_columns:
        return "text"
    column = cells.text(name)
    sample = cells.fetch(column, rest=f"where {column} is not null group by 1 order by hash(v0) limit 1000")[
        0
    ]
    words = {word.strip().lower() for word in sample} - BLANKS
    # Blanks and zeros say nothing of what may come later, and text can hold anything.
    if words <= {"0"} or any(map(_PADDED_CODE.fullmatch, words)):
        return "text"
    if cells.stored_number(name) or words <= TRUTHS.keys():
        return "number"
    bare = [_UNIT_OF_MEASURE.sub("", word) for word in words - TRUTHS.keys()]
    numeric = sum(any(math.isfinite(parse_number(word, mark)) for mark in ".,") for word in bare)
    return "number" if 2 * numeric > len(words) else "text"


def _frequency(group: NDArray[np.int64], day: NDArray[np.int32]) -> Frequency:
    steps = (np.diff(group) == 0) & (np.diff(day) > 0)
    gaps = np.diff(day)[steps]
    if len(gaps) and gaps.min() >= 25 and np.diff(TIME_GRIDS["monthly"].period(day))[steps].all():
        return "monthly"
    if len(gaps) and np.mean(gaps % 7 == 0) >= 0.9 and np.diff(TIME_GRIDS["weekly"].period(day))[steps].all():
        return "weekly"
    return "daily"


def _in_order(
    cells: Cells, group: NDArray[np.int64], day: NDArray[np.int32], values: list[NDArray[Any]]
) -> NDArray[np.intp]:
    """The rows by series and date. Unless strict, one of equal repeats stays, and none of unequal ones."""
    rows = np.flatnonzero(cells.keep)
    rows = rows[np.lexsort((day[rows], group[rows]))]
    frequency = cells.options.frequency or (_frequency(group[rows], day[rows]) if cells.strict else "daily")
    cells.settle(frequency=frequency)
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
