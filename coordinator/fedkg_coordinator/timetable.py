"""When a job runs: once, or by a cron expression, for ever or for a span."""

import calendar
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import islice, takewhile
from typing import Self

from cronsim import CronSim, CronSimError

from fedkg.errors import InputError
from fedkg.service.names import checked_zone

MAX_RUNS = 4000
"""The most runs that a span may hold, and how far ahead a schedule without one is followed."""
_MAX_YEARS = 50
_SPAN = r"\s*([1-9][0-9]{0,4})\s*(d|days?|w|weeks?|m|mo|months?|y|years?)\s*"


def runs(cron: str, timezone: str, after: float) -> Iterator[datetime]:
    """The times of a schedule's runs, each strictly later than `after`."""
    try:
        times = CronSim(cron, datetime.fromtimestamp(after, checked_zone(timezone)))
    except (CronSimError, ValueError) as error:
        raise InputError(f"{cron!r:.80} is not a cron expression: {error}") from None
    # In the hour that repeats when clocks go back, cronsim gives times from its first pass.
    return (run for run in times if run.timestamp() > after)


def first_run(cron: str, timezone: str, after: float) -> float:
    if (run := next(runs(cron, timezone, after), None)) is None:
        raise InputError(f"{cron!r} matches no future time")
    return run.timestamp()


def span_end(span: str, timezone: str, start: float) -> float:
    """Months and years are the calendar's, so that 24 months hold 24 monthly runs."""
    if not (match := re.fullmatch(_SPAN, span.lower())):
        raise InputError(f"--for {span!r:.40}: write days, weeks, months or years, as in 90d, 8w, 24m or 2y")
    count, unit, moment = int(match[1]), match[2][0], datetime.fromtimestamp(start, checked_zone(timezone))
    if count > _MAX_YEARS * {"d": 365, "w": 52, "m": 12, "y": 1}[unit]:
        raise InputError(f"--for {span}: a span is at most {_MAX_YEARS} years")
    if unit in "dw":
        return (moment + timedelta(days=count * (7 if unit == "w" else 1))).timestamp()
    year, month = divmod(moment.year * 12 + moment.month - 1 + count * (12 if unit == "y" else 1), 12)
    day = min(moment.day, calendar.monthrange(year, month + 1)[1])
    return moment.replace(year=year, month=month + 1, day=day).timestamp()


@dataclass(frozen=True)
class Timetable:
    runs: Sequence[datetime]
    """Never empty."""
    cron: str = ""
    ends: float | None = None

    @classmethod
    def once(cls, time: float) -> Self:
        return cls([datetime.fromtimestamp(time, UTC)])

    @classmethod
    def repeating(cls, cron: str, timezone: str, after: float, ends: float | None) -> Self:
        first, last = first_run(cron, timezone, after), ends or after + _MAX_YEARS * 365 * 86_400
        if first > last:
            raise InputError(f"{cron!r} matches no time in that span")
        within = takewhile(lambda run: run.timestamp() <= last, runs(cron, timezone, after))
        if len(found := list(islice(within, MAX_RUNS + 1))) > MAX_RUNS and ends:
            raise InputError(f"{cron!r} runs more than {MAX_RUNS:,} times in that span")
        return cls(found[:MAX_RUNS], cron, ends)

    @cached_property
    def times(self) -> list[float]:
        return [run.timestamp() for run in self.runs]
