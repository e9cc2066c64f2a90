"""One row for each series and period: repeats are resolved, and finer rows are summed."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts
from fedkg.tables.cells import Cells
from fedkg.tables.names import key
from fedkg.tasks.sales.common.calendar import TIME_GRIDS, Array
from fedkg.tasks.sales.config import Frequency
from fedkg.tasks.sales.data.columns import ORDER_DETAILS, QUANTITIES
from fedkg.tasks.sales.data.lines import Lines
from fedkg.tasks.sales.data.table import SalesTable, as_numbers

# Patterns for keys, tried in this order. Any other column of numbers gets its plain mean.
_PER_ITEM = r".*(price|preis|prix|precio|unitcost|rate|percent|pct).*|discount"
_AMOUNTS = r".*(amount|revenue|sales|total|turnover|profit|quantity|qty|units|customers|visitors|returns).*"


def period_starts(lines: Lines, frequency: Frequency) -> NDArray[np.bool_]:
    """Which of the sorted rows are the first of their series and period."""
    first = np.ones(len(lines.rows), bool)
    period = lines.day if frequency == "daily" else TIME_GRIDS[frequency].period(lines.day)
    first[1:] = (lines.group[1:] != lines.group[:-1]) | (period[1:] != period[:-1])
    return first


def first_repeat(lines: Lines, frequency: Frequency) -> int | None:
    """A row of the cells whose series already has one for that period."""
    repeats = ~period_starts(lines, frequency)
    return int(lines.rows[repeats.argmax()]) if repeats.any() else None


def repeat_message(cells: Cells, frequency: Frequency, row: int) -> str:
    series, date = cells.cell("series_id", row), cells.cell("date", row)
    return f"series {series} has a duplicate {frequency} row for the date {date}"


def distinguishing_column(lines: Lines, frequency: Frequency) -> str | None:
    """A further column that could be part of the series, and with which no period would repeat."""
    run = np.cumsum(period_starts(lines, frequency))
    for name, (words, codes) in lines.texts.items():
        if not re.fullmatch(f"{ORDER_DETAILS}|{_PER_ITEM}|{_AMOUNTS}", key(name)):
            own = codes[lines.rows]
            if own.min() >= 0 and np.diff(np.sort(run * len(words) + own)).all():
                return name
    return None


def resolve_repeats(lines: Lines, frequency: Frequency, columns: str = "") -> None:
    """Of several rows for one period, one stays if all are equal. Otherwise none does, unless strict."""
    repeats = ~period_starts(lines, frequency)
    if not repeats.any():
        return
    later = np.flatnonzero(repeats)
    differs = lines.day[later] != lines.day[later - 1]
    values: list[Array] = [lines.sales, *(codes for _, codes in lines.texts.values())]
    for column in values:
        one, other = column[lines.rows[later]], column[lines.rows[later - 1]]
        differs |= (one != other) & ((one == one) | (other == other))
    if lines.cells.strict and differs.any():
        at = later[differs.argmax()]
        one, other = lines.rows[at - 1 : at + 1] + 1
        raise InputError(f"data rows {one:,} and {other:,} differ, but have the same {columns}")
    run = np.cumsum(~repeats)
    conflicting = np.isin(run, run[later[differs]])
    lines.set_aside(conflicting, "conflicting duplicate")
    lines.set_aside(repeats[~conflicting], "duplicate")


def as_table(lines: Lines, frequency: Frequency, *, summed: bool = False) -> SalesTable:
    """If `summed`, a period's rows become one, which is dated by the period's first day."""
    cells, rows, day, group = lines.cells, lines.rows, lines.day, lines.group
    label_numbers: dict[str, Array] = {}
    if summed:
        starts = np.flatnonzero(period_starts(lines, frequency))
        with ThreadPoolExecutor(1) as pool:
            last_labels = pool.submit(_last_labels, lines, starts)
            sales, numbers, label_numbers = _summaries(lines, starts)
        codes = last_labels.result()
        cells.stats.noted["rows summed into another"] += len(rows) - len(starts)
        grid, rows, group = TIME_GRIDS[frequency], rows[starts], group[starts]
        day = grid.first_day(grid.period(day[starts])).astype(np.int32)
    else:
        sales, numbers = lines.sales[rows], {name: own[rows] for name, own in lines.numbers.items()}
        codes = {name: own[rows] for name, (_, own) in lines.texts.items()}
    written = {name: _with_blank(lines.texts[name][0])[own] for name, own in codes.items()}
    firsts = np.flatnonzero(np.diff(group, prepend=-1))
    (series, owner), units = lines.series, lines.units
    # Unless strict, each unit simply keeps its own rows of a series.
    if cells.strict and len(shared := rows[firsts[1:]][np.diff(owner[rows[firsts]]) == 0]):
        raise InputError(f"series {cells.cell('series_id', int(shared[0]))} is in more than one privacy unit")
    return SalesTable(
        series=series[owner[rows[firsts]]],
        starts=np.append(firsts, len(rows)),
        day=day,
        sales=sales,
        numbers=numbers,
        texts={name: own for name, own in written.items() if name not in numbers},
        written={name: written[name] for name in numbers},
        label_numbers=label_numbers,
        frequency=frequency,
        unit=units[0][units[1][rows[firsts]]] if units else None,
        options=cells.options,
        stats=cells.stats,
    )


def _with_blank(words: Texts) -> Texts:
    return np.append(words, np.array([""], object))


def _reduce(operation: np.ufunc, values: Array, starts: Array) -> Array:
    return operation.reduceat(values, starts) if len(starts) else values


def _last_labels(lines: Lines, starts: Array) -> dict[str, Array]:
    """Texts are numbered in order, so this is the last in the alphabet: a holiday's name before "0"."""
    return {name: _reduce(np.maximum, own[lines.rows], starts) for name, (_, own) in lines.texts.items()}


def _summaries(lines: Lines, starts: Array) -> tuple[Array, dict[str, Array], dict[str, Array]]:
    """Each period's sales, its numbers, and its labels as numbers, since a job may read them so."""
    rows, sizes = lines.rows, np.diff(starts, append=len(lines.rows))

    def sorted_numbers(name: str) -> Array | None:
        if name in lines.numbers:
            return lines.numbers[name][rows]
        words, codes = lines.texts[name]
        distinct = as_numbers(_with_blank(words), lines.cells.options.decimal)
        return distinct[codes[rows]] if np.isfinite(distinct).any() else None

    def total(values: Array) -> tuple[Array, Array]:
        """The sum and the count of the values that are not blank."""
        if not (blank := np.isnan(values)).any():
            return _reduce(np.add, values, starts), sizes
        counts = sizes - _reduce(np.add, blank.astype(int), starts)
        return np.where(counts > 0, _reduce(np.add, np.where(blank, 0, values), starts), np.nan), counts

    def summary(name: str, values: Array) -> Array:
        if not re.fullmatch(_PER_ITEM, key(name)):
            sums, counts = total(values)
            return sums if re.fullmatch(_AMOUNTS, key(name)) else sums / counts
        # Returns and lines with no quantity have no weight. A period with only those gets the plain mean.
        weights = np.where(np.isnan(values), 0, np.fmax(quantity, 0))
        mean = total(values * weights)[0] / total(weights)[0]
        return (
            mean if np.isfinite(mean).all() else np.where(np.isfinite(mean), mean, np.divide(*total(values)))
        )

    sales = quantity = lines.sales[rows]
    if counted := next((name for name in lines.texts if key(name) in map(key, QUANTITIES)), None):
        quantity = np.full(len(rows), np.nan) if (own := sorted_numbers(counted)) is None else own
    found: dict[str, Any] = {}
    with np.errstate(all="ignore"):
        for name in lines.texts:
            if (values := sorted_numbers(name)) is not None:
                found[name] = _finite(summary(name, values))
        sales = _finite(total(sales)[0])
    return sales, {name: found.pop(name) for name in lines.numbers}, found


def _finite(values: Array) -> Array:
    values[np.isinf(values)] = np.nan
    return values


def observed_in_full(lines: Lines, table: SalesTable, source: Frequency) -> NDArray[np.bool_]:
    """Whether each of the summed table's periods has sales for every one of its days, weeks or months."""
    grid, finer = TIME_GRIDS[table.frequency], TIME_GRIDS[source]
    following = grid.first_day(grid.period(table.day) + 1).astype(np.int64)
    starts = np.flatnonzero(period_starts(lines, table.frequency))
    observed = _reduce(np.add, np.isfinite(lines.sales[lines.rows]).astype(int), starts)
    return np.asarray(observed >= finer.period(following) - finer.period(table.day))


def whole_periods(lines: Lines, frequency: Frequency, source: Frequency) -> tuple[int, int] | None:
    """The first and last period that the table's dates cover in full. Weekdays with no row do not count."""
    day = lines.day[np.isfinite(lines.sales)[lines.rows]] if np.isnan(lines.sales).any() else lines.day
    if not len(day):
        return None
    grid, finer = TIME_GRIDS[frequency], TIME_GRIDS[source]
    days = np.flatnonzero(np.bincount(day - day.min())) + day.min()
    first, last = grid.period(days[[0, -1]]).tolist()
    if source == frequency or len(set(grid.period(days).tolist())) == len(days):
        return first, last
    start, end = grid.first_day(np.array([first, last + 1])).astype(np.int64)
    covered = finer.period(days[[0, -1]])

    def lacks_any(others: Array) -> bool:
        outside = (finer.period(others) < covered[0]) | (finer.period(others) > covered[1])
        return bool((outside & np.isin(others % 7, days % 7)).any())

    return first + lacks_any(np.arange(start, days[0])), last - lacks_any(np.arange(days[-1], end))
