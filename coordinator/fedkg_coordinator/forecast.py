"""A job or schedule beside the silos' public records: what it can afford, and who cannot pay.

Each silo still decides for itself when it is offered a job. Nothing here does I/O.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import ROUND_DOWN, Context

from fedkg.engine.periods import Period
from fedkg.engine.spec import MAX_EPSILON, MIN_EPSILON, JobRequest, JobSpec
from fedkg.errors import InputError, RefusedError
from fedkg.privacy.accounting import epsilon_of
from fedkg_coordinator.affordability import MIN_SHARE, Allowance
from fedkg_coordinator.timetable import Timetable


@dataclass(frozen=True)
class Forecast:
    """A job's runs, beside the allowances of the silos that have stated one."""

    request: JobRequest
    spec: JobSpec
    timetable: Timetable
    allowances: Mapping[str, Allowance]
    unknown: int
    """How many more silos may be able to pay."""

    @property
    def cost(self) -> float:
        return self.spec.cost_of(self.spec.steps)

    @property
    def periods(self) -> list[Period | None]:
        text = self.request.period
        return [Period.parse(text, run) if text else None for run in self.timetable.runs]

    def largest_epsilon(self) -> float:
        """What every silo can pay for each run, but for one so short of budget that it is better left out."""
        if len(self.allowances) < self.spec.least_cohort:
            raise InputError(
                f"planning needs {self.spec.least_cohort} silos that offer {self.spec.dataset}, "
                f"and {len(self.allowances)} have connected; wait for them, or give --epsilon"
            )
        times, periods = self.timetable.times, self.periods
        costs = {silo: each.largest_cost(times, periods) for silo, each in self.allowances.items()}
        cohort = sorted(costs.values())[-self.spec.least_cohort]
        epsilon = self._epsilon(min(cost for cost in costs.values() if cost >= MIN_SHARE * cohort))
        if epsilon < MIN_EPSILON:
            poor = sorted(silo for silo, cost in costs.items() if self._epsilon(cost) < MIN_EPSILON)
            raise RefusedError(
                f"no epsilon lets {self.spec.least_cohort} silos pay for {len(times):,} runs: jobs that have "
                f"run or are planned take the yearly limit of {', '.join(poor)}. See `fedkg admin schedule`"
            )
        return epsilon

    def runs_paid(self) -> dict[str, int]:
        times, cost = self.timetable.times, self.cost
        return {silo: allowance.runs_paid(times, cost) for silo, allowance in self.allowances.items()}

    def cohort_runs(self) -> int:
        """How many runs enough silos pay for on time, if those that have not said can pay for all."""
        runs, paid = len(self.timetable.runs), self.runs_paid()
        counts = sorted([*paid.values(), *[runs] * self.unknown])
        # With too few silos for a cohort, a job waits for more, and all that are here will be needed.
        return min(counts[-self.spec.least_cohort :], default=runs)

    def check(self) -> None:
        """Raises unless a cohort can pay for the first run or, if the schedule has an end, for them all."""
        paid = self.cohort_runs()
        if paid >= (len(self.timetable.runs) if self.timetable.ends else 1):
            return
        what = f"run {paid + 1}, on {self._date(paid)}" if self.timetable.cron else "this job"
        poor = {silo: count for silo, count in self.runs_paid().items() if count <= paid}
        raise RefusedError(
            f"no cohort of {self.spec.least_cohort} silos can pay for {what}. "
            + " ".join([*self._shortfalls(poor), *self._remedies(paid)])
        )

    def notes(self) -> list[str]:
        """What the admin should know, although a cohort can pay."""
        runs = len(self.timetable.runs)
        poor = {silo: count for silo, count in self.runs_paid().items() if count < runs}
        return [*self._shortfalls(poor), *self._drop_outs()]

    def summary(self) -> str:
        """For the list of schedules."""
        if len(self.allowances) < self.spec.least_cohort:
            return "unknown until enough silos have connected"
        runs, paid, each = len(self.timetable.runs), self.cohort_runs(), self.runs_paid()
        if paid == runs:
            text = (
                f"pays for all {runs:,} runs" if self.timetable.ends else f"pays for the next {runs:,} runs"
            )
        else:
            text = f"pays for {paid:,} runs on time, but not for the one on {self._date(paid)}"
        poorest = min(each, key=each.__getitem__)
        return text + (f"; {poorest} misses run {each[poorest] + 1:,}" if each[poorest] < paid else "")

    def _shortfalls(self, paid: Mapping[str, int]) -> Iterator[str]:
        silos: dict[str, list[str]] = {}
        for silo, count in sorted(paid.items()):
            silos.setdefault(self._shortfall(self.allowances[silo], count), []).append(silo)
        return (f"{', '.join(names)}: {why}." for why, names in silos.items())

    def _shortfall(self, allowance: Allowance, paid: int) -> str:
        if self.cost > allowance.per_job:
            return f"the policy allows at most epsilon {self._epsilon(allowance.per_job):g} for a job"
        until = _time_text(self._earliest(allowance, paid))
        run = f"run {paid + 1:,}" if self.timetable.cron else "it"
        return f"the yearly limit has no room for {run} until {until}"

    def _earliest(self, allowance: Allowance, run: int) -> float:
        times = self.timetable.times
        return allowance.after(times[:run], self.cost).earliest(self.cost, times[run])

    def _remedies(self, paid: int) -> Iterator[str]:
        needed = max(min(self.spec.least_cohort - self.unknown, len(self.allowances)), 1)
        times = self.timetable.times if self.timetable.ends else self.timetable.times[:1]
        costs = sorted(each.largest_accepted(times) for each in self.allowances.values())
        if (epsilon := self._epsilon(costs[-needed])) >= MIN_EPSILON:
            yield f"Epsilon {epsilon:g} would fit."
        start = sorted(self._earliest(each, paid) for each in self.allowances.values())[needed - 1]
        if not self.timetable.cron and math.isfinite(start):
            yield f"As it is, it could run with --at {_time_text(start)}."

    def _drop_outs(self) -> Iterator[str]:
        """Balances are secret, so this is about a unit that has paid for all that is on the record."""
        silos: dict[int, list[str]] = {}
        times, periods, cost = self.timetable.times, self.periods, self.cost
        for silo, allowance in sorted(self.allowances.items()):
            if cost <= allowance.per_job and (runs := allowance.runs_of_one_unit(times, periods, cost)) < len(
                times
            ):
                silos.setdefault(runs, []).append(silo)
        for runs, names in silos.items():
            run = f"run {runs + 1:,}" if self.timetable.cron else "this job"
            yield (
                f"{', '.join(names)}: users or series that are in every job have too little budget left "
                f"for {run}, and drop out. Newer ones go on."
            )

    def _epsilon(self, cost: float) -> float:
        """Rounded down to three figures. The accountant's own error must not turn 4 into 3.99."""
        exact = round(epsilon_of(cost, self.spec.delta), 9)
        return min(float(Context(3, ROUND_DOWN).create_decimal(str(exact))), MAX_EPSILON)

    def _date(self, run: int) -> str:
        return f"{self.timetable.runs[run]:%Y-%m-%d %H:%M}"


def _time_text(time: float) -> str:
    """As `--at` takes it, and not before `time`."""
    return f"{datetime.fromtimestamp(math.ceil(time / 60) * 60, UTC):%Y-%m-%dT%H:%MZ}"
