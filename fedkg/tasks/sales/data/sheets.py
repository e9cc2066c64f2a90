"""The habits of spreadsheets and reports, undone before any cell is parsed."""

import logging
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import Mask
from fedkg.tables.cells import Cells
from fedkg.tables.ids import TOTAL
from fedkg.tables.names import key, shown
from fedkg.tables.typed import decoded, join_cells, text_array
from fedkg.tasks.sales.common.calendar import TIME_GRIDS
from fedkg.tasks.sales.config import PERIOD_NAMES, Frequency
from fedkg.tasks.sales.data.columns import further_columns, id_parts
from fedkg.tasks.sales.data.options import SalesOptions

_log = logging.getLogger(__name__)

SUBTOTAL = rf"(?:.*\s)?(?:{TOTAL})(?:\s.*)?"
"""Also the name of some products, so it takes more than this to set a row aside."""
PERIOD_NUMBER = r"[A-Za-z]{0,7}[ _.-]?(\d{1,4})"
SINGLE_SERIES = "all"


def constant(cells: Cells, name: str, text: str) -> None:
    cells.columns[name], cells.titles[name] = (text_array([text]), np.zeros(len(cells), np.int32)), name


def set_totals_aside(cells: Cells, own: SalesOptions) -> None:
    """A total holds other units' sales, so it must never become a series."""
    ids = id_parts(cells, "series_id")
    if "date" in cells and not own.orders:
        cells.set_aside(cells.matches("date", SUBTOTAL), "total")
    # A subtotal's row leaves the finest column blank.
    if finest := ["date"] * ("date" in cells and not own.orders) or ids[1:][-1:]:
        cells.set_aside(_any_matches(cells, ids, SUBTOTAL) & cells.matches(finest[0], ""), "total")
    if own.totals == "keep" or not (own.totals or (cells.strict and not own.registered)):
        return
    totals = _any_matches(cells, ids, TOTAL)
    if not own.totals and totals.any() and not (cells.keep & ~totals).any():
        cells.stats.unfit_for_jobs = "its only series is a total; if it will stay so, add --totals keep"
        return
    cells.settle(totals="skip")
    cells.set_aside(totals, "total")


def _any_matches(cells: Cells, names: Sequence[str], pattern: str) -> Mask:
    found = np.zeros(len(cells), bool)
    for name in names:
        found |= cells.matches(name, pattern)
    return found


def carry_labels_down(cells: Cells) -> None:
    """Fill in the labels that a pivot table gives only on the first row of each group.

    Never at a job: without a unit's first row, the rows below would pass to the unit above.
    """
    if not cells.strict:
        return
    parts = id_parts(cells, "series_id")
    keys = [*parts, *(name for name in ("unit", "date") if name in cells)]
    empty = {name: cells.matches(name, "") for name in keys}
    # A row with no label at all, such as one of units or an unnamed total, belongs to no group.
    rows = np.flatnonzero(cells.keep & ~np.all(list(empty.values()), axis=0))
    blanks = {name: blank[rows] for name, blank in empty.items()}
    grouped = [name for name, blank in blanks.items() if blank.any() and not blank[0]]
    if not grouped or all(blank.any() for blank in blanks.values()):
        return

    def carried(name: str) -> NDArray[np.int32]:
        labelled = ~cells.matches(name, "")[rows]
        return cells.encoded(name)[1][rows[np.maximum.accumulate(np.arange(len(rows)) * labelled)]]

    def distinct(names: Sequence[str]) -> int:
        return int(np.unique([carried(name) for name in names], axis=1).shape[1])

    # A stray blank in a tidy table fails these tests: each group is labelled once, and no row repeats.
    bare = np.all([blanks[name] for name in grouped], axis=0)
    if distinct(grouped) != np.count_nonzero(~bare) or distinct(keys) != len(rows):
        return
    for name in further_columns(cells):
        blank = cells.matches(name, "")[rows]
        if name not in keys and bare.any() and blank[bare].all() and not blank[0]:
            grouped.append(name)
    for name in grouped:
        values, codes = cells.encoded(name)
        codes = codes.copy()
        codes[rows] = carried(name)
        cells.columns[name] = values, codes
    if len(parts) > 1:
        cells.columns["series_id"] = join_cells([cells.text(name) for name in parts], "/", None)
    cells.stats.noted["labels carried down"] += int(np.count_nonzero(np.any(list(blanks.values()), axis=0)))
    title = shown(cells.titles[grouped[0]])
    _log.warning("%s is given only on each group's first row, and was carried down", title)
    cells.stats.unfit_for_jobs = (
        f"{title} is given only on each group's first row, so one series' rows could pass to another;"
        " repeat the labels on every row"
    )


def join_date_parts(cells: Cells) -> None:
    """Take a week, month, quarter or day together with the year in another column."""
    own = {key(cells.titles[name]): name for name in further_columns(cells)}
    period = key(cells.titles["date"])
    parts = ["year", *["month"] * (period == "day")]
    if not cells.strict or period not in PERIOD_NAMES.values() or not all(part in own for part in parts):
        return
    if cells.matches("date", r"\D*\d{0,2}").all():
        # The parts stay as further columns, as they do under `--column date=year+week`.
        cells.columns[period], cells.titles[period] = cells.columns["date"], cells.titles["date"]
        names = [*(own[part] for part in parts), period]
        cells.columns["date"] = join_cells([cells.text(name) for name in names], "-", None)
        cells.titles["date"] = "+".join(cells.titles[name] for name in names)
        cells.settle(columns=cells.options.columns | {name: cells.titles[name] for name in ("date", period)})


def date_period_numbers(cells: Cells, own: SalesOptions) -> Frequency | None:
    """Turn the numbers of periods into dates, given the date of number 1. Returns their step."""
    title = cells.titles["date"]
    if not own.start_date:
        if cells.strict and not cells.options.date_format and cells.keep.any():
            _refuse_numbers(title, cells.cell("date", int(np.argmax(cells.keep))))
        return None
    named = (frequency for frequency, name in PERIOD_NAMES.items() if name in key(title))
    if not (step := next(named, own.sum_from or own.frequency)):
        raise InputError(f"--start-date: say with --frequency what the numbers in {shown(title)} count")
    if not re.fullmatch(r"(19|2[01])\d\d-\d\d-\d\d", own.start_date):
        raise InputError(f"--start-date {own.start_date}: write it as in 2025-01-06")
    try:
        start = np.array([own.start_date], "datetime64[D]").astype(np.int64)
    except ValueError:
        raise InputError(f"--start-date {own.start_date}: no such date") from None

    def dated(text: str) -> str:
        if not (number := re.fullmatch(PERIOD_NUMBER, text.strip(), re.ASCII)):
            return text
        return str(TIME_GRIDS[step].later(start, np.array([int(number[1]) - 1])).astype("datetime64[D]")[0])

    values, codes = cells.encoded("date")
    cells.columns["date"] = text_array(map(dated, decoded(values))), codes
    return step


def _refuse_numbers(title: str, cell: str) -> None:
    if re.fullmatch(r"'(19|20)\d\d'", cell):
        raise InputError(
            f"{title} {cell} is a year, and the longest period that can be forecast is a quarter"
        )
    if re.fullmatch(r"(?i)'(?:w|wk|week|kw|d|day|m|month|p|period|q)?[ _.-]?\d{1,4}'", cell):
        raise InputError(
            f"{title} {cell} is a period's number, not a date; give the first day of number 1 with"
            " --start-date, as in --start-date 2025-01-06"
        )
