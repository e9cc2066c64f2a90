"""Calendar periods in UTC: a year, a quarter or a month, written `2026`, `2026-Q3` or `2026-07`."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from fedkg.errors import InputError

Length = Literal["month", "quarter", "year"]
MONTHS: dict[str, int] = {"month": 1, "quarter": 3, "year": 12}
PERIOD = r"(19[7-9][0-9]|2[0-9]{3})(?:-Q([1-4])|-(0[1-9]|1[0-2]))?"
RELATIVE_PERIOD = "last-(month|quarter|year)"


@dataclass(frozen=True, order=True)
class Period:
    first_month: int
    """Counted from January of the year 0."""
    months: int

    @classmethod
    def parse(cls, text: str, now: datetime | None = None) -> "Period":
        """Given `now`, the text may also be `last-month`, `last-quarter` or `last-year`."""
        if now and (match := re.fullmatch(RELATIVE_PERIOD, text)):
            current = cls(now.year * 12 + now.month - 1, 1).widened(match[1])
            return cls(current.first_month - current.months, current.months)
        if not (match := re.fullmatch(PERIOD, text)):
            raise InputError(
                f"{text!r:.40} is not a period; write 2026, 2026-Q3, 2026-07, "
                "last-year, last-quarter or last-month"
            )
        january, quarter, month = int(match[1]) * 12, match[2], match[3]
        if quarter:
            return cls(january + 3 * (int(quarter) - 1), 3)
        return cls(january + int(month) - 1, 1) if month else cls(january, 12)

    def __str__(self) -> str:
        year, month = divmod(self.first_month, 12)
        return {12: f"{year}", 3: f"{year}-Q{month // 3 + 1}", 1: f"{year}-{month + 1:02}"}[self.months]

    @property
    def start(self) -> float:
        """In seconds since 1970."""
        return _seconds(self.first_month)

    @property
    def end(self) -> float:
        """The first moment after the period."""
        return _seconds(self.first_month + self.months)

    def widened(self, length: str) -> "Period":
        """The month, quarter or year in which this period starts."""
        return Period(self.first_month - self.first_month % MONTHS[length], MONTHS[length])

    def overlaps(self, other: "Period") -> bool:
        return self.start < other.end and other.start < self.end


def _seconds(month: int) -> float:
    return datetime(month // 12, month % 12 + 1, 1, tzinfo=UTC).timestamp()
