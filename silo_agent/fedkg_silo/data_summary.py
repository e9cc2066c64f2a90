"""A few figures of a silo's table, and the rule that tells a collapsed export from an ordinary change.

They depend on every row, so only the personal track may read them.
"""

import time
from typing import Any, Self

import numpy as np

from fedkg.service.settings import Settings
from fedkg.task.base import Task

_MIN_SHARE = 0.5
"""Of the rows, and of the units, that were expected."""
_MAX_RISE_IN_SET_ASIDE = 0.05
_MAX_DAYS_BACK = 2
_DAY_S = 86_400


def _ranks(units: int) -> list[int]:
    """1, 2, 4 and so on, up to `units`."""
    return [1 << power for power in range(units.bit_length())]


class DataSummary(Settings):
    """Of the units that are not forgotten. The lists bound what forgetting some more can change."""

    rows: int
    units: int
    set_aside: float
    """The share of the file's rows that could not be used."""
    forgotten: int
    """The length of the list of forgotten units."""
    rows_of_largest: list[int]
    """The rows of the largest 1, 2, 4, ... units together."""
    latest_days: list[int]
    """The last day of the 1st, 2nd, 4th, ... most recent unit, since 1970. Empty if rows have no dates."""

    @classmethod
    def of(cls, task: Task, table: Any, forgotten: int) -> Self:
        spans, facts = task.unit_spans(table), task.describe(table)
        at = np.array(_ranks(len(spans.ids)), int) - 1
        # Rows from the future are plans or typing errors, and may well be gone tomorrow.
        latest = np.minimum(np.sort(spans.last)[::-1][at], time.time()) // _DAY_S
        return cls(
            rows=int(spans.rows.sum()),
            units=len(spans.ids),
            set_aside=sum(facts.get("set_aside", {}).values()) / max(facts.get("rows", 0), 1),
            forgotten=forgotten,
            rows_of_largest=np.sort(spans.rows)[::-1].cumsum()[at].tolist(),
            latest_days=latest.astype(int).tolist() if np.isfinite(spans.last).all() else [],
        )

    def collapse_since(self, accepted: "DataSummary") -> str | None:
        """What has collapsed, in words. Units forgotten since count as the largest and the most recent."""
        erased, ranks = max(self.forgotten - accepted.forgotten, 0), _ranks(accepted.units)
        erased_rows = np.interp(
            erased, [0, *ranks, accepted.units], [0, *accepted.rows_of_largest, accepted.rows]
        )
        if self.set_aside > accepted.set_aside + _MAX_RISE_IN_SET_ASIDE:
            return f"{self.set_aside:.0%} of its rows are set aside, up from {accepted.set_aside:.0%}"
        if self.rows < _MIN_SHARE * (accepted.rows - erased_rows):
            return f"it has {self.rows:,} usable rows, down from {accepted.rows:,}"
        if self.units < _MIN_SHARE * (accepted.units - erased):
            return f"it has {self.units:,} users or series, down from {accepted.units:,}"
        # One more unit is passed over where there are enough, since a wrong date may have been corrected.
        passed_over = erased + (accepted.units > 1)
        days = [day for rank, day in zip(ranks, accepted.latest_days, strict=False) if rank > passed_over]
        if days and self.latest_days and self.latest_days[0] < days[0] - _MAX_DAYS_BACK:
            now, before = (np.datetime64(each.latest_days[0], "D") for each in (self, accepted))
            return f"its latest date is {now}, back from {before}"
        return None
