"""Further columns from a second table, such as prices, stores' attributes or holidays.

It is a look-up: each row of sales takes at most one row, chosen by its own ids and date.
"""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts
from fedkg.tables.cells import Cells
from fedkg.tables.names import key
from fedkg.tables.options import ReadOptions
from fedkg.tables.schema import Schema
from fedkg.tables.source import open_table
from fedkg.tables.typed import join_cells
from fedkg.tasks.sales.common.calendar import TIME_GRIDS, Array
from fedkg.tasks.sales.data import sheets
from fedkg.tasks.sales.data.columns import DATE, MAX_FURTHER_COLUMNS
from fedkg.tasks.sales.data.lines import parse_lines
from fedkg.tasks.sales.data.options import SalesOptions
from fedkg.tasks.sales.data.periods import as_table, resolve_repeats
from fedkg.tasks.sales.data.table import SalesTable

_log = logging.getLogger(__name__)

_SCHEMA = Schema(
    fields=(replace(DATE, required=False),),
    further=MAX_FURTHER_COLUMNS,
    companion=True,
    min_columns=2,
    dated=False,
)
_PERIODS = 1 << 20  # More than lie between 1901 and 2199.


@dataclass(frozen=True)
class Join:
    keys: tuple[str, ...]
    """Columns of the sales table. Their cells, joined, are the series of `values`."""
    dated: bool
    values: SalesTable
    index: dict[str, int]
    places: Array
    """Each row's series and period as one ascending number."""
    days_held: Array
    """For each series that is a weekly or monthly list, the most days for which a row holds."""

    def rows(self, table: SalesTable) -> Array:
        """The row of `values` for each of the table's, or -1."""
        if not len(self.values):
            return np.full(len(table), -1)
        ids = map("/".join, zip(*(_cells(table, name) for name in self.keys), strict=True))
        owner = np.array([self.index.get(each, -1) for each in ids] if self.keys else [0] * len(table), int)
        wanted = owner * _PERIODS + TIME_GRIDS[table.frequency].period(table.day) * self.dated
        rows = np.searchsorted(self.places, wanted, "right") - 1
        age = table.day - self.values.day[rows]
        held = (wanted - self.places[rows] < _PERIODS // 2) & (age >= 0) & (age < self.days_held[owner])
        return np.where((owner >= 0) & (rows >= 0) & ((self.places[rows] == wanted) | held), rows, -1)

    def __call__(self, table: SalesTable) -> SalesTable:
        rows = self.rows(table)

        def looked_up(values: Array) -> Array:
            found = np.full(len(rows), "" if values.dtype == object else np.nan, values.dtype)
            found[rows >= 0] = values[rows[rows >= 0]]
            return found

        groups = ("numbers", "texts", "written", "label_numbers")
        added = {
            group: getattr(table, group) | {n: looked_up(v) for n, v in getattr(self.values, group).items()}
            for group in groups
        }
        return replace(table, **added)


def _cells(table: SalesTable, name: str) -> Texts:
    if name in ("series_id", "unit"):
        return (table.series if name == "series_id" else table.unit_ids)[table.owner]
    return table.column(name, "text")


def join_tables(
    table: SalesTable, given: ReadOptions, *, strict: bool, must_match: bool = True
) -> SalesTable:
    """Add the columns of each `--join` table. `given` are the options before the sales table settled any."""
    formats = given.model_dump(include={"date_format", "timezone", "encoding", "decimal", "kinds"})
    named = {
        ours: theirs for ours, theirs in given.columns.items() if ours not in ("series_id", "unit", "sales")
    }
    settled = {}
    for path in (str(each.absolute()) for each in SalesOptions.of(given).join):
        options = (given.joined or {}).get(path) or ReadOptions(columns=named, **formats)
        join = _read(Path(path), options, table, strict)
        if strict and len(table) and (found := np.count_nonzero(join.rows(table) >= 0)) < len(table):
            by = " and ".join([*join.keys, *["date"] * join.dated])
            if not found and must_match:
                raise InputError(f"{path}: no row matches the sales by {by}")
            table.stats.noted[f"rows with no match in {Path(path).name}"] += len(table) - int(found)
            if join.keys:
                _log.warning("%s: no match by %s for %d of %d rows", path, by, len(table) - found, len(table))
        table = replace(join(table), joins=(*table.joins, *[join] * join.dated))
        settled[path] = join.values.options
    update = {"join": list(settled), "joined": settled} if settled else {}
    return replace(table, options=table.options.model_copy(update=update))


def _stem(title: str) -> str:
    return re.sub(r"(?<=.)(id|nbr|no|number|code)$", "", key(title))


def _keys(cells: Cells, table: SalesTable) -> dict[str, str]:
    """The sales table's columns to match, and the joined table's for them: ids, or else any in common."""
    titles, theirs = table.options.columns, [name for name in cells.titles if name not in ("date", "sales")]

    def partner(ours: str) -> str | None:
        for plain in (key, _stem):
            for name in theirs:
                if plain(cells.titles[name]) in (plain(titles.get(ours, ours)), plain(ours)):
                    return name
        return None

    parts = [part for name in ("series_id", "unit") for part in titles.get(name, "").split("+")]
    ids = [
        *(name for name in ("series_id", "unit") if name in titles),
        *(n for n in table.kinds if titles.get(n) in parts),
    ]
    for names in (ids, table.kinds):
        if found := {ours: name for ours in names if (name := partner(ours))}:
            return found
    return {}


def _read(path: Path, options: ReadOptions, table: SalesTable, strict: bool) -> Join:
    with open_table(path, _SCHEMA, options, strict=strict) as cells:
        if dated := "date" in cells:
            sheets.join_date_parts(cells)
        if not (keys := _keys(cells, table)) and not dated:
            raise InputError("it has neither a date nor a column of the sales table to be joined by")
        parts, title = (
            [cells.text(n) for n in keys.values()],
            "+".join(cells.titles[n] for n in keys.values()),
        )
        # The sales table's own columns win.
        for name in list(cells.titles):
            if name in (*keys.values(), "unit", "sales") or table.find(name):
                del cells.titles[name]
        if keys:
            cells.columns["series_id"], cells.titles["series_id"] = join_cells(parts, "/", None), title
        else:
            sheets.constant(cells, "series_id", sheets.SINGLE_SERIES)
        if not dated:
            sheets.constant(cells, "date", "1970-01-01")
        lines = parse_lines(cells, with_sales=False)
        resolve_repeats(lines, "daily", " and ".join([*keys, *["date"] * dated]))
        values = as_table(lines, table.frequency, summed=dated and table.frequency != "daily")
    owner, gaps = values.owner, np.diff(values.day)
    inner = np.diff(owner) == 0

    def mostly(chosen: Array) -> Array:
        counts = [np.bincount(owner[1:], inner & each, len(values.series)) for each in (chosen, inner)]
        return np.asarray((counts[0] >= 2) & (counts[0] >= 0.8 * counts[1]))

    held = np.where(mostly(gaps == 7), 7, 31 * mostly((gaps >= 28) & (gaps <= 31))) * (
        table.frequency == "daily"
    )
    places = owner.astype(np.int64) * _PERIODS + TIME_GRIDS[table.frequency].period(values.day) * dated
    return Join(tuple(keys), dated, values, {name: at for at, name in enumerate(values.series)}, places, held)
