"""What one silo's public record can pay for, and when. Costs are in mu². Nothing here does I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedkg.engine.periods import MONTHS, Period
from fedkg_proto import fedkg_pb2 as wire

DAY = 86_400
WINDOW = 366 * DAY
"""How long after its start a job counts against the yearly limit: 365 days, and one in which to run."""
MIN_SHARE = 0.25
"""A plan gives up no more of a budget than leaves this part of it, at which the noise doubles."""
# A silo reserves a billionth more than a job's cost.
_ROUNDING = 1 + 2e-9

Floats = NDArray[np.float64]


class Charge(NamedTuple):
    """Counts against the yearly limit from `start` until just before `end`."""

    start: float
    end: float
    cost: float

    @classmethod
    def of_job(cls, start: float, cost: float) -> Self:
        return cls(start, start + WINDOW, cost)


@dataclass(frozen=True, kw_only=True)
class Allowance:
    per_job: float
    per_year: float
    cap: float
    """What one unit can pay in its life or, if the silo has periods, in each."""
    period: str = ""
    charges: Sequence[Charge] = ()

    @classmethod
    def stated(
        cls, dataset: wire.Dataset, now: float, planned: Iterable[Charge], returned: float
    ) -> Self | None:
        """None unless the silo stated usable figures.

        `planned` are jobs that it has not accepted yet. It frees `returned` once it hears that a job ended.
        """
        limits = dataset.cost_per_job, dataset.cost_per_year, dataset.cost_cap
        spent = [Charge(0, each.time, each.cost) for each in dataset.expiries]
        figures = (*limits, dataset.cost_left, *(figure for charge in spent for figure in charge))
        if min(limits) <= 0 or not all(abs(figure) < 2**33 for figure in figures):
            return None
        held = dataset.cost_per_year - dataset.cost_left - math.fsum(charge.cost for charge in spent)
        accepted = (charge for charge in planned if charge.cost <= min(limits) * _ROUNDING)
        charges = [*spent, Charge(0, now + WINDOW, held - returned), *accepted]
        return cls(
            per_job=min(limits),
            per_year=dataset.cost_per_year,
            cap=dataset.cost_cap,
            period=dataset.period if dataset.period in MONTHS else "",
            charges=[charge for charge in charges if charge.cost > 1e-12],
        )

    def left(self, times: Sequence[float] | Floats) -> Floats:
        """What the yearly limit leaves at each time."""
        starts, ends, costs = _columns(self.charges)
        return self.per_year - _sum_until(times, starts, costs) + _sum_until(times, ends, costs)

    def after(self, runs: Sequence[float], cost: float) -> Self:
        return replace(self, charges=[*self.charges, *(Charge.of_job(run, cost) for run in runs)])

    def runs_paid(self, runs: Sequence[float], cost: float) -> int:
        """How many of the runs it pays for on time, before the first that it does not."""
        fits = (_in_window(runs, runs) * cost * _ROUNDING <= self.left(runs)) & (cost <= self.per_job)
        return int(np.argmin([*fits, False]))

    def earliest(self, cost: float, after: float) -> float:
        """When it can first pay for one such job. Infinite if it never can."""
        times = np.array(sorted({after, *(charge.end for charge in self.charges if charge.end > after)}))
        fits = (cost * _ROUNDING <= self.left(times)) & (cost <= self.per_job)
        return float(times[fits].min(initial=math.inf))

    def largest_accepted(self, runs: Sequence[float]) -> float:
        """The most that each of these runs may cost, without crowding out a job that is already planned."""
        times = np.array([*runs, *(charge.start for charge in self.charges)])
        count = _in_window(times, runs)
        return max(min(self.per_job, float((self.left(times)[count > 0] / count[count > 0]).min())), 0)

    def largest_cost(self, runs: Sequence[float], periods: Sequence[Period | None]) -> float:
        """As `largest_accepted`, and such that a unit which is present throughout takes part in every run.

        That unit also pays for the other jobs, unless it would have too little left. Then the plan is for
        units that have joined since.
        """
        left = self._cap_left(runs)
        budget = left if left >= MIN_SHARE * self.cap else self.cap
        return min(self.largest_accepted(runs), budget / max(self._runs_so_far(periods)))

    def runs_of_one_unit(self, runs: Sequence[float], periods: Sequence[Period | None], cost: float) -> int:
        """How many runs a unit that pays for every job takes part in, before the first that it misses."""
        paid = np.array(self._runs_so_far(periods)) * cost * _ROUNDING
        others = 0 if self.period else self._others(runs[0], runs)
        return int(np.argmin([*(paid + others <= self.cap), False]))

    def _cap_left(self, runs: Sequence[float]) -> float:
        """The record does not say which period a job read, so a period counts as unread."""
        return self.cap - (0 if self.period else float(self._others(runs[0], runs[-1:])[0]))

    def _others(self, since: float, times: Sequence[float]) -> Floats:
        """What the jobs on the record at `since`, and those planned up to each time, cost together."""
        starts, _, costs = _columns([charge for charge in self.charges if charge.end > since])
        return _sum_until(times, starts, costs)

    def _runs_so_far(self, periods: Sequence[Period | None]) -> list[int]:
        """For each run, how many runs up to it draw on the same cap. `periods` has each run's."""
        seen: Counter[Period | None] = Counter()
        counts = []
        for period in periods:
            cap = period.widened(self.period) if period and self.period else None
            seen[cap] += 1
            counts.append(seen[cap])
        return counts


def _columns(charges: Sequence[Charge]) -> Floats:
    return np.array(charges, float).reshape(-1, len(Charge._fields)).T


def _sum_until(times: Sequence[float] | Floats, events: Floats, costs: Floats) -> Floats:
    order = np.argsort(events)
    sums: Floats = np.r_[0, costs[order].cumsum()][np.searchsorted(events[order], times, "right")]
    return sums


def _in_window(times: Sequence[float] | Floats, runs: Sequence[float]) -> NDArray[np.intp]:
    """How many of the ascending `runs` count against the yearly limit at each time."""
    return np.searchsorted(runs, times, "right") - np.searchsorted(runs, np.subtract(times, WINDOW), "right")
