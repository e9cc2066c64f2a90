"""What the gaps between a series' dates say about a table's frequency."""

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.dates import named_period
from fedkg.tasks.sales.common.calendar import TIME_GRIDS, Array
from fedkg.tasks.sales.config import PERIOD_NAMES, Frequency
from fedkg.tasks.sales.data.lines import Lines
from fedkg.tasks.sales.data.options import SalesOptions

_MIN_STEPS = 3
_REGULAR = 0.8
"""The share of gaps that make a spacing regular."""
_SUMMABLE: dict[Frequency, tuple[Frequency, ...]] = {
    "daily": ("weekly", "four-weekly", "monthly", "quarterly"),
    "weekly": ("four-weekly",),
    "monthly": ("quarterly",),
}


def _steps(group: Array, day: Array) -> NDArray[np.intp]:
    """The sorted rows after which the same series has a later day."""
    return np.flatnonzero((np.diff(group) == 0) & (np.diff(day) > 0))


def _readings(before: Array, after: Array, unit: Array) -> list[Frequency]:
    """The frequency that all gaps show, then what they show without each unit's."""
    gaps, monthly = after - before, TIME_GRIDS["monthly"]
    # Converting to months is slow, and tells nothing of a short gap.
    long = gaps >= 25
    months, same_day = np.zeros(len(gaps), int), np.zeros(len(gaps), bool)
    months[long] = monthly.period(after[long]) - monthly.period(before[long])
    same_day[long] = monthly.later(before[long], months[long]) == after[long]
    tests = (
        gaps > 0,
        (gaps % 28 == 0) & ~same_day,
        months > 0,
        (months > 0) & (months % 3 == 0),
        gaps % 7 == 0,
    )
    counts = np.array([np.bincount(unit, test) for test in tests])
    total, fours, in_months, quarters, weeks = counts.sum(1, keepdims=True) - np.c_[np.zeros(5), counts]
    found = np.select(
        [fours >= 0.9 * total, quarters == total, in_months == total, weeks >= _REGULAR * total],
        ["four-weekly", "quarterly", "monthly", "weekly"],
        "daily",
    )
    return list(found[total > 0].tolist())


def regular_frequency(group: Array, day: Array, min_steps: int = _MIN_STEPS) -> Frequency | None:
    """The frequency at which these sorted rows nearly all follow each other, if there are enough to tell."""
    if len(steps := _steps(group, day)) < min_steps:
        return None
    found = _readings(day[steps], day[steps + 1], np.zeros(len(steps), int))[0]
    gaps = TIME_GRIDS[found].period(day[steps + 1]) - TIME_GRIDS[found].period(day[steps])
    return found if np.mean(gaps == 1) >= _REGULAR else None


def named_frequency(date_format: str | None) -> Frequency | None:
    return next((each for each, name in PERIOD_NAMES.items() if name == named_period(date_format)), None)


def short_weeks(group: Array, day: Array) -> NDArray[np.bool_]:
    """A series' first or last row, if it is less than a week from a neighbour that keeps to whole weeks."""
    gaps = np.where(np.diff(group) == 0, np.diff(day), -1)
    gaps = np.r_[-1, -1, gaps, -1, -1][: len(day) + 3]
    short, whole = (gaps > 0) & (gaps < 7), (gaps > 0) & (gaps % 7 == 0)
    first = (gaps[1:-2] < 0) & short[2:-1] & whole[3:]
    return np.asarray(first | ((gaps[2:-1] < 0) & short[1:-2] & whole[:-3]))


def settle_frequency(lines: Lines, own: SalesOptions) -> SalesOptions:
    """Settles `frequency`, and `sum_from` if rows are finer than that. One unit's dates decide neither."""
    cells = lines.cells
    named = named_frequency(cells.options.date_format)
    if not cells.strict or own.sum_from or (own.frequency and own.registered):
        cells.settle(frequency=own.frequency or own.sum_from or "daily")
    elif own.orders and not named:
        if not own.frequency:
            _refuse_coarse_orders(lines.day)
        cells.settle(frequency=own.frequency or "daily")
    elif own.frequency:
        _settle_summing(lines, own.frequency, own.orders)
    else:
        cells.settle(frequency=_detect(lines) or named or "daily")
    own = SalesOptions.of(cells.options).model_copy(update={"registered": own.registered})
    if own.sum_from and own.frequency not in (own.sum_from, *_SUMMABLE.get(own.sum_from, ())):
        raise InputError(f"its rows are {own.sum_from}, and do not add up to {own.frequency} sales")
    return own


def _whole_steps(lines: Lines) -> tuple[Array, Array, Array]:
    """Each gap's two days and its unit, less the gaps beside a short week."""
    kept = ~short_weeks(lines.group, lines.day)
    day = lines.day[kept]
    steps = _steps(lines.group[kept], day)
    before, after, unit = day[steps], day[steps + 1], lines.privacy_unit[kept][steps]
    if kept.all() or len(steps) >= _MIN_STEPS:
        return before, after, unit
    steps = _steps(lines.group, lines.day)
    return lines.day[steps], lines.day[steps + 1], lines.privacy_unit[steps]


def _detect(lines: Lines) -> Frequency | None:
    before, after, unit = _whole_steps(lines)
    if not (found := _readings(before, after, unit)):
        return None
    if others := set(found) - {found[0]}:
        raise InputError(
            f"one series makes the dates look {found[0]}, and the others {min(others)};"
            " say which with --frequency"
        )
    grid = TIME_GRIDS[found[0]]
    low, high = np.quantile(after - before, [0.1, 0.9], method="nearest")
    periods = grid.period(after) - grid.period(before)
    if len(unit) >= _MIN_STEPS and high <= 1.35 * low and np.mean(periods > 1) >= 0.9:
        days = f"{low}" if low == high else f"{low} to {high}"
        raise InputError(
            f"the dates are {days} days apart, but sales must be {', '.join(TIME_GRIDS)}; if these are"
            f" {found[0]} sales that lack some rows, add --frequency {found[0]}"
        )
    return found[0]


def _refuse_coarse_orders(day: Array) -> None:
    """Order lines are summed by day, unless all of a long run of dates say that they stand for more."""
    days = np.flatnonzero(np.bincount(day - day.min(initial=0))) + day.min(initial=0)
    if len(days) > 5 and (found := regular_frequency(np.zeros(len(days)), days)) not in (None, "daily"):
        raise InputError(f"the dates look {found}; say with --frequency into which periods to sum the rows")


def _settle_summing(lines: Lines, frequency: Frequency, orders: bool) -> None:
    lines.cells.settle(frequency=frequency)
    if orders or frequency == "daily":
        return
    before, after, unit = _whole_steps(lines)
    crowded = np.unique(unit[TIME_GRIDS[frequency].period(before) == TIME_GRIDS[frequency].period(after)])
    # Several dates in a period of one unit among many are left to be refused as duplicates.
    if len(crowded) >= min(2, max(len(np.unique(lines.privacy_unit)), 1)):
        found = _readings(before, after, unit)
        if others := set(found) - {found[0]}:
            raise InputError(
                f"one series makes the dates look {found[0]}, and the others {min(others)};"
                " say which with --sum-from"
            )
        if found[0] != frequency:
            lines.cells.settle(sum_from=found[0])
