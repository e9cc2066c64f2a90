"""A sales table's cells parsed, and its rows put in order. A period may still have several."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.tables.arrays import Texts
from fedkg.tables.cells import Cells
from fedkg.tables.dates import DAY, named_zone, read_clock, zone_offsets
from fedkg.tables.kinds import detect_kind
from fedkg.tables.numbers import parse_numbers, read_numbers, settle_decimal
from fedkg.tables.options import Kind
from fedkg.tasks.sales.data.columns import further_columns
from fedkg.tasks.sales.data.table import as_numbers


@dataclass
class Lines:
    """`rows`, `group` and `day` are sorted by group and day. The other arrays keep the cells' order."""

    cells: Cells
    rows: NDArray[np.intp]
    group: NDArray[np.int64]
    """One series within one privacy unit."""
    day: NDArray[np.int32]
    series: tuple[Texts, NDArray[np.int32]]
    """The distinct ids, and each row's index among them. Likewise `units` and `texts`."""
    units: tuple[Texts, NDArray[np.int32]] | None
    sales: NDArray[np.float64]
    numbers: dict[str, NDArray[np.float64]]
    texts: dict[str, tuple[Texts, NDArray[np.int32]]]
    """Every further column, also those in `numbers`."""

    @property
    def privacy_unit(self) -> NDArray[np.int32]:
        """Of the sorted rows."""
        return (self.units or self.series)[1][self.rows]

    def set_aside(self, chosen: NDArray[np.bool_], reason: str) -> None:
        """`chosen` is among the sorted rows."""
        if chosen.any():
            mask = np.zeros(len(self.cells), bool)
            mask[self.rows[chosen]] = True
            self.cells.set_aside(mask, reason)
            self.rows, self.group, self.day = self.rows[~chosen], self.group[~chosen], self.day[~chosen]


def parse_lines(cells: Cells, *, with_sales: bool, every_row: bool = False, timed: bool = False) -> Lines:
    """With `every_row`, a blank id or date is refused. Unless `timed`, a time of day is worth a note."""

    def require(blank: NDArray[np.bool_], name: str) -> None:
        if every_row:
            cells.refuse(blank, name, "is blank")
        cells.require(blank, name)

    cells.key_columns = ("series_id", "date")
    series, units = cells.texts("series_id"), cells.texts("unit") if "unit" in cells else None
    require(series[1] < 0, "series_id")
    day, blank = _days(cells, timed)
    require(blank, "date")
    if units:
        require(units[1] < 0, "unit")
    further = further_columns(cells)
    kinds = {name: cells.options.kinds.get(name) or _kind(cells, name) for name in further}
    cells.settle(kinds=kinds)
    numeric = [name for name in further if kinds[name] == "number"]
    labels = [name for name in further if kinds[name] == "text"]
    settle_decimal(cells, ["sales"] * with_sales + numeric, labels, (units or series)[1])
    wide = getattr(cells.options, "wide", None) == "series"
    hint = " (if that column is no series, name it as a further one: --column notes=YOURS)" * wide
    sales = read_numbers(cells, "sales", hint, dash=0.0) if with_sales else np.full(len(cells), np.nan)
    numbers = {name: _further_numbers(cells, name) for name in numeric}
    texts = {name: cells.texts(name) for name in further}
    group = series[1].astype(np.int64)
    rows, group, day = _sorted(cells.keep, group * len(units[0]) + units[1] if units else group, day)
    return Lines(cells, rows, group, day, series, units, sales, numbers, texts)


def _sorted(
    keep: NDArray[np.bool_], group: NDArray[np.int64], day: NDArray[np.int32]
) -> tuple[Any, Any, Any]:
    """The kept rows by group, day and position, with their groups and days. `group` is overwritten."""
    rows = np.flatnonzero(keep)
    if len(rows) < len(keep):
        group, day = group[rows], day[rows]
    first = int(day.min(initial=0))
    row_bits, day_bits = len(keep).bit_length(), (int(day.max(initial=0)) - first).bit_length()
    if int(group.max(initial=0)).bit_length() + day_bits + row_bits > 63:
        order = np.lexsort((day, group))
        return rows[order], group[order], day[order]
    # Sorting all three in one integer is several times quicker than `lexsort`.
    packed = np.left_shift(group, day_bits, out=group)
    packed |= day - first
    packed <<= row_bits
    packed |= rows
    packed.sort()
    np.bitwise_and(packed, (1 << row_bits) - 1, out=rows)
    packed >>= row_bits
    day = (packed & ((1 << day_bits) - 1)).astype(np.int32) + first
    packed >>= day_bits
    return rows, packed, day


def _further_numbers(cells: Cells, name: str) -> NDArray[np.float64]:
    """Unless strict, what a column of labels would give, since other units' cells decided the type."""
    if cells.strict:
        return read_numbers(cells, name, f" (if the column holds labels, use --text {name})", dash=np.nan)
    numbers = parse_numbers(cells, name, dash=np.nan)
    if (unreadable := np.isinf(numbers)).any():
        words, codes = cells.texts(name)
        numbers[unreadable] = as_numbers(np.append(words, "")[codes[unreadable]], cells.options.decimal)
        cells.note(unreadable & np.isnan(numbers), f"unreadable {name}, taken as blank")
    return numbers


def _days(cells: Cells, timed: bool) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """The date as written, or for an instant the date in `--timezone` if that is given; and the blanks."""
    clock, offset = read_clock(cells, "date")
    if cells.options.timezone:
        instants = ~np.isnan(clock + offset)
        utc = (clock - offset)[instants]
        clock[instants] = utc + zone_offsets(named_zone(cells.options.timezone), utc, local=False)
    blank = np.isnan(clock)
    clock[blank] = 0
    day = np.floor(np.divide(clock, DAY, out=clock)).astype(np.int32)
    if not timed:
        cells.note(clock > day, "time of day ignored")
    return day, blank


def _kind(cells: Cells, name: str) -> Kind:
    id_columns = [part for each in ("series_id", "unit") for part in cells.titles.get(each, "").split("+")]
    return "text" if cells.titles[name] in id_columns else detect_kind(cells, name)
