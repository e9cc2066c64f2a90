"""Periods that have no row. They are filled with zeros only when a table is used, in one of two ways.

A release may read only a unit's own rows, so there a series' zeros lie between its own first and last row.
In the personal track they run on to the last period of the whole table.
"""

import logging
import time
from dataclasses import replace

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.dates import DAY
from fedkg.tasks.sales.common.calendar import MAX_HISTORY_YEARS, TIME_GRIDS, Array
from fedkg.tasks.sales.config import PERIOD_NAMES, Frequency
from fedkg.tasks.sales.data.lines import Lines
from fedkg.tasks.sales.data.table import SalesTable

_log = logging.getLogger(__name__)

_MAX_MISSING, _ALMOST_NO_ZEROS = 0.1, 0.01
_MIN_PERIODS = 8
"""With fewer rows, or fewer missing, a table shows no habit."""
_MIN_EFFECT = 0.01
"""The share of all sales that the missing periods would add, at their series' mean."""


def require_choice(lines: Lines, frequency: Frequency, *, registered: bool) -> None:
    """Refuse a table that seems to leave out its zeros, whose forecasts would be too high."""
    sales, periods = lines.sales[lines.rows], TIME_GRIDS[frequency].period(lines.day)
    starts = np.flatnonzero(np.diff(lines.group, prepend=-1))
    rows = np.diff(starts, append=len(periods))
    gaps = periods[starts + rows - 1] - periods[starts] + 1 - rows
    share = gaps.sum() / max(gaps.sum() + rows.sum(), 1)
    if min(gaps.sum(), rows.sum()) < _MIN_PERIODS or share <= _MAX_MISSING:
        return
    if np.mean(sales == 0) >= _ALMOST_NO_ZEROS:
        return
    sums = np.add.reduceat(np.clip(np.nan_to_num(sales), 0, 1e18), starts)
    problem = (
        f"{share:.0%} of the {PERIOD_NAMES[frequency]}s in its series have no row, and almost no row is 0;"
        " add --missing zero if nothing was sold then, or --missing unknown if sales were not recorded"
    )
    if registered or (sums * gaps / rows).sum() < _MIN_EFFECT * sums.sum():
        _log.warning("%s. They are taken as unknown", problem)
    else:
        raise InputError(problem)


def for_release(table: SalesTable) -> SalesTable:
    """Each series from its own rows alone. They cannot show whether its first and last sums are complete."""
    if table.sums_longer_periods:
        sales = table.sales.copy()
        sales[table.starts[:-1]] = sales[table.starts[1:] - 1] = np.nan
        table = replace(table, sales=sales)
    return with_zeros(table)


def for_personal_use(table: SalesTable) -> SalesTable:
    """Sums that the table's first or last date cut short are blank, and zeros run to its end."""
    if not table.span:
        return with_zeros(table)
    grid, (first, last) = TIME_GRIDS[table.frequency], table.span
    if table.sums_longer_periods:
        periods = grid.period(table.day)
        table = replace(table, sales=np.where((first <= periods) & (periods <= last), table.sales, np.nan))
    # A row from the future is a plan or a typing error, and says nothing of what the others sold.
    return with_zeros(table, min(last, int(grid.period(np.array([int(time.time() // DAY)]))[0])))


def with_zeros(table: SalesTable, until: int | None = None) -> SalesTable:
    """Under `--missing zero`, a row for every period of each series, up to the period `until` at least.

    Further columns keep their last value. Blanks would mark just the periods with no sales.
    """
    if table.missing != "zero" or not len(table):
        return table
    grid, last_rows = TIME_GRIDS[table.frequency], table.starts[1:] - 1
    periods = grid.period(table.day)
    following: Array = np.roll(periods, -1)
    following[last_rows] = (
        periods[last_rows] + 1 if until is None else np.maximum(periods[last_rows], until) + 1
    )
    # Older history is never read, and one stray date must not cost centuries of rows.
    begins = np.maximum(periods + 1, (following[last_rows] - MAX_HISTORY_YEARS * grid.year)[table.owner])
    counts = 1 + np.maximum(following - begins, 0)
    ends = np.cumsum(counts)
    source = np.repeat(np.arange(len(table)), counts)
    step = np.arange(len(source)) - (ends - counts)[source]
    filled = table.take(source, slice(None), np.r_[0, ends[last_rows]])
    later = grid.later(filled.day, step + (begins - periods - 1)[source])
    day = np.where(step > 0, later, filled.day).astype(np.int32)
    filled = replace(filled, day=day, sales=np.where(step > 0, 0.0, filled.sales))
    for join in table.joins:
        filled = join(filled)
    return filled
