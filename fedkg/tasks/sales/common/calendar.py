"""Periods as consecutive integers, and the calendar features of each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from dateutil.easter import easter
from numpy.typing import NDArray

from fedkg.tasks.sales.config import Frequency

Array: TypeAlias = NDArray[Any]

DAYS_PER_YEAR = 365.2425
MAX_HISTORY_YEARS = 6
_DAYS, _MONTHS = {"daily": 1, "weekly": 7, "four-weekly": 28}, {"monthly": 1, "quarterly": 3}


@dataclass(frozen=True)
class TimeGrid:
    """How one frequency numbers its periods. Lengths are in periods; `month` and `half_life` are tuned."""

    frequency: Frequency
    week: int
    year: int
    month: int
    """The window of recent averages."""
    half_life: float
    """Of the exponentially weighted mean that is the baseline's level."""
    context: int
    """The length of the TCN's input: a power of two."""

    def period(self, days: Array) -> Array:
        """Days since 1970 to periods. Weeks start on Monday."""
        if months := _MONTHS.get(self.frequency):
            return days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) // months
        length = _DAYS[self.frequency]
        return (days.astype(np.int64) + 3) // length if length > 1 else days.astype(np.int64)

    def first_day(self, periods: Array) -> Array:
        if months := _MONTHS.get(self.frequency):
            return (periods * months).astype("datetime64[M]").astype("datetime64[D]")
        length = _DAYS[self.frequency]
        return (periods * length - 3 if length > 1 else periods).astype("datetime64[D]")

    def held_back(self, span: Any) -> Any:
        """How many of the last periods of so long a history are kept for measuring the gain from joining."""
        return np.minimum(max(self.year // 12, 1), span // 8)

    def later(self, days: Array, periods: Array) -> Array:
        """The same weekday, or day of the month as far as it has one, so many periods on."""
        if not (months := _MONTHS.get(self.frequency)):
            return np.asarray(days + periods * _DAYS[self.frequency])
        monthly = TIME_GRIDS["monthly"]
        month = monthly.period(days)
        own, first, end = (
            monthly.first_day(each).astype(np.int64)
            for each in (month, month + periods * months, month + periods * months + 1)
        )
        return np.asarray(np.minimum(first + days - own, end - 1))


TIME_GRIDS: dict[Frequency, TimeGrid] = {
    "daily": TimeGrid("daily", week=7, year=364, month=28, half_life=9, context=32),
    "weekly": TimeGrid("weekly", week=1, year=52, month=8, half_life=4, context=16),
    "four-weekly": TimeGrid("four-weekly", week=1, year=13, month=6, half_life=3, context=8),
    "monthly": TimeGrid("monthly", week=1, year=12, month=6, half_life=3, context=8),
    "quarterly": TimeGrid("quarterly", week=1, year=4, month=4, half_life=2, context=8),
}


class Term(NamedTuple):
    """A group of regressors in the seasonal profile, with their coefficients' tuned prior deviation."""

    component: str
    prior_std: float
    columns: Array


def one_hot(index: Array, size: int) -> Array:
    """An index outside [0, size) gives a row of zeros."""
    return np.asarray(index[..., None] == np.arange(size), np.float32)


def _fourier(phase: Array, order: int) -> Array:
    angle = 2 * np.pi * phase[:, None] * np.arange(1, order + 1)
    return np.hstack([np.sin(angle), np.cos(angle)])


def _splines(phase: Array, knots: int) -> Array:
    """Periodic linear B-splines. They are local, so a short history leaves the rest of the year alone."""
    distance = np.abs((phase[:, None] * knots - np.arange(knots) + knots / 2) % knots - knots / 2)
    return np.asarray(np.maximum(1 - distance, 0))


def _easter_sundays(years: Array) -> Array:
    """Western Easter in each year. Years are clipped to those that `datetime` can hold."""
    distinct, inverse = np.unique((years.astype(np.int64) + 1970).clip(1, 9999), return_inverse=True)
    return np.array([easter(year) for year in distinct.tolist()], "datetime64[D]")[inverse]


class Calendar:
    """The calendar features of `length` consecutive periods."""

    def __init__(self, grid: TimeGrid, start: int, length: int) -> None:
        self.grid, self.start = grid, start
        self.periods = np.arange(start, start + length)
        self.days = grid.first_day(self.periods)
        self.months = self.days.astype("datetime64[M]")
        self.years = self.days.astype("datetime64[Y]")
        self.weekday = (self.periods + 3) % grid.week
        self.day_of_month = (self.days - self.months).astype(np.int64)
        self.to_month_end = (self.months + 1 - self.days).astype(np.int64) - 1
        self.month_phase = self.day_of_month / (self.day_of_month + self.to_month_end + 1)
        self.year_phase = (self.days - self.years).astype(np.int64) / DAYS_PER_YEAR
        self.from_december_10 = (np.rint(self.year_phase * DAYS_PER_YEAR).astype(np.int64) - 343) % 365
        self.from_easter = (self.days - _easter_sundays(self.years)).astype(np.int64)
        week = (self.from_easter + 13) // 7
        self.easter_week = np.where((week >= 0) & (week < 3), week, -1)
        """0 in the week before Holy Week, 1 in it, 2 in the week after it, or else -1."""

    def terms(self, version: int) -> dict[str, Term]:
        """The seasonal profile's calendar terms, by schema version. Stored priors depend on their order."""
        if version == 1 or self.grid.frequency != "daily":
            return self._terms
        # December 30 is a busy day, and December 31 often half of one. Together they hid every other eve.
        days = self.from_december_10 - (self.from_december_10 == 20)
        return self._terms | {"christmas": self._terms["christmas"]._replace(columns=one_hot(days // 2, 12))}

    @cached_property
    def _terms(self) -> dict[str, Term]:
        if self.grid.frequency in _MONTHS:
            return {
                "month_of_year": Term("year", 0.3, one_hot(self.periods % self.grid.year, self.grid.year))
            }
        if self.grid.frequency == "four-weekly":
            return {"period_of_year": Term("year", 0.3, _splines(self.year_phase, self.grid.year))}
        daily = self.grid.frequency == "daily"
        terms = {
            "monthly_cycle": Term("month", 0.09, _fourier(self.month_phase, 3)),
            "yearly_cycle": Term("year", 0.12, _fourier(self.year_phase, 1)),
            "fortnight_of_year": Term("year", 0.05 if daily else 0.12, _splines(self.year_phase, 26)),
            # Sales around Christmas and Easter change too fast for the splines.
            "christmas": Term("year", 0.29, one_hot(self.from_december_10 // (2 if daily else 4), 12)),
            "weeks_around_easter": Term("year", 0.09, one_hot(self.from_easter // 7 + 2, 4)),
        }
        if not daily:
            return terms
        weekend = (self.weekday[:, None] >= 5) - 2 / 7
        last_working_day = (self.weekday < 5) & (self.to_month_end < np.where(self.weekday == 4, 3, 1))
        return terms | {
            "days_around_easter": Term("year", 0.07, one_hot(self.from_easter + 6, 12)),
            "weekday": Term("week", 0.45, one_hot(self.weekday, 7)),
            "weekend_by_season": Term("week", 0.09, weekend * _splines(self.year_phase, 12)),
            "first_days_of_month": Term("month", 0.045, one_hot(self.day_of_month, 16)),
            "weekend_by_time_of_month": Term("month", 0.045, weekend * _fourier(self.month_phase, 1)),
            "month_end": Term("month", 0.11, np.c_[last_working_day, one_hot(self.to_month_end, 2)]),
        }

    @cached_property
    def features(self) -> dict[str, Array]:
        """The network's calendar inputs. They omit the time of year, with which it would memorise dates."""
        return {
            "weekday": one_hot(self.weekday, self.grid.week),
            "monthly_cycle": _fourier(self.month_phase, 2) / 2,
            "christmas": one_hot(self.from_december_10 // 8, 4),
            "easter": np.abs(self.from_easter + 2) < 5,
        }

    @cached_property
    def matching_periods(self) -> Array:
        """One of `yearly_lags` for each earlier year, with Easter matched to Easter. [periods, years]"""
        lags = self.yearly_lags[:, min(self.grid.week - 1, 1)]
        if self.grid.year < 52:
            return np.asarray(lags)
        back = np.arange(1, MAX_HISTORY_YEARS)
        # Days from the lag to that year's Easter, less the same for the period itself: whole weeks.
        sunday = _easter_sundays(self.years[:, None] - back)
        from_easter = (self.grid.first_day(self.start + lags) - sunday).astype(np.int64)
        week = (from_easter + 13) // 7
        to_easter = (self.from_easter[:, None] - from_easter) // 7
        out_of_easter = np.select([week == 0, week == 1, week == 2], [-1, -2, 1], 0)
        shift = np.where(self.easter_week[:, None] >= 0, to_easter, out_of_easter)
        return np.asarray(lags + self.grid.week * shift)

    @cached_property
    def yearly_lags(self) -> Array:
        """The index of the matching period in earlier years; negative if none. [periods, rules, years]

        A holiday keeps its date, its weekday counted from the start or the end of the month, or its
        distance from Easter. Matching by all four rules needs no list of holidays.
        """
        back = np.arange(1, MAX_HISTORY_YEARS)
        index = np.arange(len(self.periods))[:, None]
        if self.grid.frequency != "daily":
            days = _DAYS.get(self.grid.frequency)
            year = DAYS_PER_YEAR / days if days else self.grid.year
            return np.asarray((index - np.rint(back * year).astype(np.int64))[:, None])
        month = self.months[:, None] - 12 * back
        first = (month.astype("datetime64[D]") - self.days[0]).astype(np.int64)
        last = ((month + 1).astype("datetime64[D]") - self.days[0]).astype(np.int64) - 1
        sunday = (_easter_sundays(self.years[:, None] - back) - self.days[0]).astype(np.int64)
        rules = [
            first + self.day_of_month[:, None],
            first + (index - first) % 7 + self.day_of_month[:, None] // 7 * 7,
            last - (last - index) % 7 - self.to_month_end[:, None] // 7 * 7,
            np.where(np.abs(self.from_easter[:, None] - 5) < 60, sunday + self.from_easter[:, None], -1),
        ]
        return np.stack(rules, axis=1)
