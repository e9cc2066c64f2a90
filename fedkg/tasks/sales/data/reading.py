"""Reads sales, and the rows to forecast.

Every table takes the same steps: its layout becomes one row a line (`wide`, `sheets`), cells are parsed
(`lines`), the frequency is settled (`spacing`), each period gets one row (`periods`), and other tables'
columns are looked up (`join`). What a step detects is stored in the options, and a job detects nothing.
"""

import logging
import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.cells import Cells
from fedkg.tables.ids import spelt_alike
from fedkg.tables.names import key, shown
from fedkg.tables.options import ReadOptions
from fedkg.tables.schema import NoHeader
from fedkg.tables.source import open_table
from fedkg.tasks.sales.config import Frequency
from fedkg.tasks.sales.data import m5, periods, sheets, spacing, wide
from fedkg.tasks.sales.data.columns import further_columns, future_schema, history_schema
from fedkg.tasks.sales.data.join import join_tables
from fedkg.tasks.sales.data.lines import Lines, parse_lines
from fedkg.tasks.sales.data.missing import require_choice
from fedkg.tasks.sales.data.options import SalesOptions
from fedkg.tasks.sales.data.table import SalesTable

_log = logging.getLogger(__name__)

_NAME_SERIES = "name the series' column with --column series_id=YOURS, or the only series with --series NAME"
_MIN_ROWS_TO_JUDGE = 5


def read_sales(
    source: Any, options: ReadOptions, *, strict: bool, check: Callable[[Lines], None] = lambda lines: None
) -> SalesTable:
    """`check` may refuse the parsed rows before anything else does."""
    try:
        table = _read_as_given(source, options, strict, check)
    except NoHeader as error:
        own = SalesOptions.of(options)
        if not strict or options.registered or own.wide or own.preset or own.orders:
            raise
        if not (layout := wide.detect_wide(error, options)):
            raise InputError(f"{error}{wide.wide_hint(error)}") from None
        if isinstance(source, str | PathLike) and Path(source).is_fifo():
            raise InputError(f"{source}: a wide sheet from a pipe needs --wide {layout['wide']}") from None
        try:
            table = _read_as_given(source, options.model_copy(update=layout), strict, check)
        except InputError as second:
            if layout["wide"] == "periods":
                raise
            raise InputError(f"{error}. With each column as a series: {second}") from None
        if layout["wide"] == "series":
            _log.warning("each column was read as a series; if one holds the sales, use --column sales=YOURS")
    return join_tables(table, options, strict=strict)


def _read_as_given(
    source: Any, options: ReadOptions, strict: bool, check: Callable[[Lines], None]
) -> SalesTable:
    own = SalesOptions.of(options)
    if own.preset not in (None, "m5"):
        raise InputError(f"--preset {own.preset} is not for sales")
    if (own.preset == "m5") != (own.calendar is not None):
        raise InputError("--preset m5 and --calendar FILE go together")
    if own.series and (own.wide or own.preset or "series_id" in options.columns):
        raise InputError("--series is for a table that has no column of series")
    days = m5.read_calendar(own.calendar) if own.calendar else {}
    schema = m5.WIDE if own.preset else wide.wide_schema(own, options) if own.wide else history_schema(own)
    with open_table(source, schema, options, strict=strict) as cells:
        if own.calendar:
            m5.lengthen(cells, days)
            cells.settle(calendar=str(own.calendar.absolute()))
        else:
            own = _reshape(cells, own)
        lines = parse_lines(cells, with_sales=True, timed=own.orders)
        check(lines)
        return _by_period(lines, own)


def _reshape(cells: Cells, own: SalesOptions) -> SalesOptions:
    if own.wide == "series":
        if cells.options.separator:
            cells.stats.unfit_for_jobs = (
                "in text with a column for each series, one series' stray comma or quotation mark spoils a"
                " line of all; save it as xlsx or Parquet"
            )
            if not cells.strict:
                raise InputError(cells.stats.unfit_for_jobs)
        wide.lengthen(cells, "series_id")
    # Sales in a text file are encoded too. Parquet's and a frame's are numbers already.
    cells.encode_together(["series_id", *further_columns(cells), *["sales"] * bool(cells.options.separator)])
    sheets.set_totals_aside(cells, own)
    if not own.orders:
        sheets.carry_labels_down(cells)
    if own.wide == "periods":
        wide.lengthen(cells, "date")
    if "series_id" not in cells:
        sheets.constant(cells, "series_id", own.series or sheets.SINGLE_SERIES)
    sheets.join_date_parts(cells)
    step = sheets.date_period_numbers(cells, own)
    return own.model_copy(update={"frequency": own.frequency or step})


def _by_period(lines: Lines, own: SalesOptions) -> SalesTable:
    cells = lines.cells
    if cells.strict and not own.registered:
        _check_series(lines, own)
    own = spacing.settle_frequency(lines, own)
    frequency: Frequency = own.frequency or "daily"
    source = own.sum_from or ("daily" if own.orders else frequency)
    if not own.orders:
        if source == "weekly":
            lines.set_aside(spacing.short_weeks(lines.group, lines.day), "short first or last week")
        if cells.strict and (row := periods.first_repeat(lines, source)) is not None:
            _refuse_repeat(lines, own, row)
        periods.resolve_repeats(lines, source)
        if cells.strict and not own.missing:
            require_choice(lines, source, registered=own.registered)
    cells.note(np.isnan(lines.sales), "blank sales")
    cells.note(lines.sales < 0, "negative sales")
    if not lines.units:
        cells.release()
    table = periods.as_table(lines, frequency, summed=own.orders or source != frequency)
    if source != frequency and own.missing == "unknown" and not own.orders:
        table.sales[~periods.observed_in_full(lines, table, source)] = np.nan
    return replace(
        table,
        missing=own.missing or ("zero" if own.orders else None),
        sums_longer_periods=source != frequency,
        span=periods.whole_periods(lines, frequency, source),
    )


def _refuse_repeat(lines: Lines, own: SalesOptions, row: int) -> NoReturn:
    """Each option is advised only where it would make the table readable."""
    cells, frequency = lines.cells, own.sum_from or own.frequency or "daily"
    message = periods.repeat_message(cells, frequency, row)
    if not (own.wide or own.preset):
        message += "; if the rows are order lines, sum them with --orders"
    if not (own.series or own.preset) and (name := periods.distinguishing_column(lines, frequency)):
        parts = [cells.options.columns.get("series_id"), cells.titles[name]]
        flag = shlex.quote(f"series_id={'+'.join(filter(None, parts))}")
        message += f"; if {shown(cells.titles[name])} tells series apart, use --column {flag}"
    raise InputError(message)


def _check_series(lines: Lines, own: SalesOptions) -> None:
    """Refuse what is unlikely to be the series that the user has in mind, and warn of doubtful ids."""
    cells, names = lines.cells, lines.series[0]
    if not (own.series or own.wide or "series_id" in cells.options.columns):
        if own.orders and (
            labels := [cells.titles[name] for name in lines.texts if name not in lines.numbers]
        ):
            raise InputError(f"no column series_id, though {shown(labels[0])} may be one; {_NAME_SERIES}")
    elif (
        len(lines.rows) >= _MIN_ROWS_TO_JUDGE
        and np.diff(lines.group).all()
        and len(set(lines.day.tolist())) > 2
    ):
        problem = (
            f"{shown(cells.titles['series_id'])} differs in every row, like a row number; {_NAME_SERIES}"
        )
        if key(cells.titles["series_id"]) == "id":
            raise InputError(problem)
        _log.warning("%s", problem)
    if own.totals != "keep":
        used = names[np.unique(lines.series[1][lines.rows[np.diff(lines.group, prepend=-1) > 0]])]
        if totals := [name for name in used if re.fullmatch(sheets.SUBTOTAL, name, re.IGNORECASE)]:
            _log.warning("%s is read as a series; if it adds up others, remove it", shown(totals[0]))
    if alike := spelt_alike(names):
        one, other = map(shown, alike[0][:2])
        _log.warning(
            "%s and %s are read as different series (ids spelt almost alike: %d)", one, other, len(alike)
        )


def read_future(source: Any, options: ReadOptions | None = None) -> SalesTable:
    """The rows to forecast. `sales` is all blank, and `dates` holds the dates as they were written."""
    options = options or ReadOptions()
    own = SalesOptions.of(options)
    with open_table(source, future_schema(own), options) as cells:
        if "series_id" not in cells:
            sheets.constant(cells, "series_id", own.series or sheets.SINGLE_SERIES)
        sheets.join_date_parts(cells)
        written = cells.written("date")
        sheets.date_period_numbers(cells, own)
        lines = parse_lines(cells, with_sales=False, every_row=True)
        frequency = own.frequency or spacing.regular_frequency(lines.group, lines.day) or "daily"
        if (row := periods.first_repeat(lines, frequency)) is not None:
            raise InputError(periods.repeat_message(cells, frequency, row))
        table = replace(periods.as_table(lines, frequency), dates=written[lines.rows])
    return join_tables(table, options, strict=True, must_match=False)
