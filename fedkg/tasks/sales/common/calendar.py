"""Days, weeks and months as whole numbers, and what the calendar says about each."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedkg.tasks.sales.config import Frequency

Array: TypeAlias = NDArray[Any]

YEAR = 365.2425
YEARS_KEPT = 6


@dataclass(frozen=True)
class Clock:
    frequency: Frequency
    week: int
    """Periods in a week, or 1."""
    year: int
    """Periods in a year; whole weeks for daily data."""
    month: int
    """Periods that count as recent."""
    half_life: float
    """Of the level that the baseline carries forward."""
    past: int
    """Periods that the TCN reads: a power of two."""

    @property
    def season(self) -> int:
        """The lag of the seasonal naive forecast."""
        return self.week if self.week > 1 else self.year

    def period(self, days: Array) -> Array:
        """Days since 1970 to periods. Weeks start on Monday."""
        if self.frequency == "monthly":
            return days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
        return (days.astype(np.int64) + 3) // 7 if self.frequency == "weekly" else days.astype(np.int64)

    def first_day(self, periods: Array) -> Array:
        if self.frequency == "monthly":
            return periods.astype("datetime64[M]").astype("datetime64[D]")
        return (periods * 7 - 3 if self.frequency == "weekly" else periods).astype("datetime64[D]")


TIME_GRIDS: dict[Frequency, Clock] = {
    "daily": Clock("daily", week=7, year=364, month=28, half_life=9, past=32),
    "weekly": Clock("weekly", week=1, year=52, month=8, half_life=4, past=16),
    "monthly": Clock("monthly", week=1, year=12, month=6, half_life=3, past=8),
}


class Term(NamedTuple):
    """Some columns of the profile's regression."""

    part: str
    spread: float
    """How large an effect on log sales to expect of each column."""
    columns: Array


def one_hot(index: Array, size: int) -> Array:
    """An index outside [0, size) gives a row of zeros."""
    return np.asarray(index[..., None] == np.arange(size), np.float32)


def _waves(phase: Array, count: int) -> Array:
    angle = 2 * np.pi * phase[:, None] * np.arange(1, count + 1)
    return np.hstack([np.sin(angle), np.cos(angle)])


def _hats(phase: Array, count: int) -> Array:
    """Triangles around a circle. Each is local, so a short history says nothing of the rest of the year."""
    distance = np.abs((phase[:, None] * count - np.arange(count) + count / 2) % count - count / 2)
    return np.asarray(np.maximum(1 - distance, 0))


def _easter(years: Array) -> Array:
    """Western Easter Sunday, by the anonymous Gregorian algorithm."""
    year = years.astype(np.int64) + 1970
    golden, century, rest = year % 19, year // 100, year % 100
    moon = (19 * golden + century - century // 4 - (century - (century + 8) // 25 + 1) // 3 + 15) % 30
    sunday = (32 + 2 * (century % 4) + 2 * (rest // 4) - moon - rest % 4) % 7
    after_march_22 = moon + sunday - 7 * ((golden + 11 * moon + 22 * sunday) // 451)
    return np.asarray((years.astype("datetime64[M]") + 2).astype("datetime64[D]") + 21 + after_march_22)


class Calendar:
    """A run of periods. Get one from `calendar`, since a silo's series mostly share their dates."""

    def __init__(self, clock: Clock, start: int, length: int) -> None:
        self.clock = clock
        self.periods = np.arange(start, start + length)
        self.days = clock.first_day(self.periods)
        self.months = self.days.astype("datetime64[M]")
        self.years = self.days.astype("datetime64[Y]")
        self.weekday = (self.periods + 3) % clock.week
        self.of_month = (self.days - self.months).astype(np.int64)
        self.to_month_end = (self.months + 1 - self.days).astype(np.int64) - 1
        self.month_phase = self.of_month / (self.of_month + self.to_month_end + 1)
        self.year_phase = (self.days - self.years).astype(np.int64) / YEAR
        self.from_december_10 = (np.rint(self.year_phase * YEAR).astype(np.int64) - 343) % 365
        self.from_easter = (self.days - _easter(self.years)).astype(np.int64)

    @cached_property
    def terms(self) -> list[Term]:
        if self.clock.frequency == "monthly":
            return [Term("year", 0.3, one_hot(self.periods % 12, 12))]
        daily = self.clock.frequency == "daily"
        terms = [
            Term("month", 0.09, _waves(self.month_phase, 3)),
            Term("year", 0.12, _waves(self.year_phase, 1)),
            Term("year", 0.05 if daily else 0.12, _hats(self.year_phase, 26)),
            # The weeks around Christmas and Easter change too fast for the triangles.
            Term("year", 0.29, one_hot(self.from_december_10 // (2 if daily else 4), 12)),
            Term("year", 0.09, one_hot(self.from_easter // 7 + 2, 4)),
        ]
        if not daily:
            return terms
        weekend = (self.weekday[:, None] >= 5) - 2 / 7
        last_working_day = (self.weekday < 5) & (self.to_month_end < np.where(self.weekday == 4, 3, 1))
        return [
            *terms,
            Term("year", 0.07, one_hot(self.from_easter + 6, 12)),
            Term("week", 0.45, one_hot(self.weekday, 7)),
            Term("week", 0.09, weekend * _hats(self.year_phase, 12)),
            Term("month", 0.045, np.c_[one_hot(self.of_month, 16), weekend * _waves(self.month_phase, 1)]),
            Term("month", 0.11, np.c_[last_working_day, one_hot(self.to_month_end, 2)]),
        ]

    @cached_property
    def inputs(self) -> Array:
        """What the network is told of each period. Given the whole year, it would learn dates by heart."""
        feasts = np.c_[one_hot(self.from_december_10 // 8, 4), np.abs(self.from_easter + 2) < 5]
        columns = [one_hot(self.weekday, self.clock.week), _waves(self.month_phase, 2) / 2, feasts]
        return np.hstack(columns, dtype=np.float32)

    @cached_property
    def echoes(self) -> Array:
        """[periods, kinds, years]: where each period's likes stand in earlier years; negative before the run.

        Holidays keep their date, their distance from Easter, or their weekday counted from either end of
        a month, and nobody has to say which.
        """
        back = np.arange(1, YEARS_KEPT)
        here = np.arange(len(self.periods))[:, None]
        if self.clock.frequency != "daily":
            year = YEAR / 7 if self.clock.frequency == "weekly" else 12
            return np.asarray((here - np.rint(back * year).astype(np.int64))[:, None])
        month = self.months[:, None] - 12 * back
        first = (month.astype("datetime64[D]") - self.days[0]).astype(np.int64)
        last = ((month + 1).astype("datetime64[D]") - self.days[0]).astype(np.int64) - 1
        easter = (_easter(self.years[:, None] - back) - self.days[0]).astype(np.int64)
        near_easter = np.abs(self.from_easter[:, None] - 5) < 60
        kinds = [
            first + self.of_month[:, None],
            first + (here - first) % 7 + self.of_month[:, None] // 7 * 7,
            last - (last - here) % 7 - self.to_month_end[:, None] // 7 * 7,
            np.where(near_easter, easter + self.from_easter[:, None], -1),
        ]
        return np.stack(kinds, axis=1)


calendar = lru_cache(maxsize=16)(Calendar)
