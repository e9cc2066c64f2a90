"""The ledger in terms of epsilon, for the operator. It depends on the data, so it stays inside the silo."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from fedkg.engine.periods import Period
from fedkg.errors import InputError
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.task.registry import get_task
from fedkg.task.units import UnitSpans
from fedkg_silo import datasets
from fedkg_silo.balances import Costs
from fedkg_silo.home import Home
from fedkg_silo.registry import Dataset

MAX_JOBS_COUNTED = 10
# A job at a cap's own epsilon is planned to cost a little less than the cap.
_PLANNED = 1 - 5e-9


@dataclass(frozen=True, kw_only=True)
class Budget:
    dataset: str
    epsilon_spent: float
    """The most that any unit now in the data set has spent. With periods, in any one period."""
    epsilon_with_reserved: float
    epsilon_cap: float
    epsilon_left: float
    """The largest epsilon for one more job that the yearly limit allows and some unit can pay.

    Epsilons do not add: two jobs at 4 cost 5.9, not 8.
    """
    share_left: float
    """The units' mean part of the cap, in mu², that is neither spent nor reserved."""
    delta: float
    unit: str
    c: int | None
    """The lowest c among its jobs."""
    units: int
    kind: str | None
    job_epsilon: float
    """Of the latest job or, before the first, the largest allowed. The next two count in such jobs."""
    units_by_jobs_left: dict[int, int]
    """How many units can pay for exactly so many more jobs. `MAX_JOBS_COUNTED` means at least so many."""
    jobs_left_this_year: int
    epsilon_last_year: float
    """Spent or reserved in the last 365 days, by the public record."""
    epsilon_per_year: float
    next_expiry: str | None
    """The day on which some of that stops counting."""
    period: str | None
    """The length of a period, if the budget is kept by period."""
    epsilon_by_period: dict[str, float]
    epsilon_all_periods: float
    """The most that any unit has spent in all its periods together."""
    up_to_date: bool
    """False if the units are those of the agent's last reading of the file."""

    @property
    def units_able_to_pay(self) -> int:
        return self.units - self.units_by_jobs_left.get(0, 0)


def budgets(home: Home, *, read_data: bool = True) -> list[Budget]:
    registered = home.registry.now().datasets.values()
    return [_budget(home, each, _units_now(home, each) if read_data else None) for each in registered]


def _units_now(home: Home, dataset: Dataset) -> UnitSpans | None:
    try:
        return get_task(dataset.task).unit_spans(datasets.read(home, dataset, strict=False))
    except InputError:
        return None


def _budget(home: Home, dataset: Dataset, spans: UnitSpans | None) -> Budget:
    policy, ledger, space = home.policy, home.ledger, home.id_space(dataset)
    delta, length = policy.delta, policy.period_length(dataset.name)
    cap, accounts = cost_of(policy.epsilon_total, delta), ledger.accounts_on(space)
    largest = min(cost_of(policy.epsilon_per_job, delta), cap) * _PLANNED
    job_cost = min(accounts[-1].reserved, largest) if accounts else largest
    costs = home.balances.costs(space, spans)
    units = len(costs.spent) if costs else 0
    if not (costs and units):
        # With no units to go by, the figures are those of one that was in every job.
        costs = Costs(np.array([ledger.spent(dataset.name)]), np.array([ledger.committed(dataset.name)]))
    spent, committed, left = costs.spent.max(), costs.committed.max(), np.maximum(cap - costs.committed, 0)
    by_period = {}
    if length:
        named = sorted({each for a in accounts if a.period for each in _parts(a.period, length)})
        by_period = {str(period): ledger.in_period(space, period, reserved=False) for period in named}
        # A period that jobs on the whole history have read is closed, with what those cost.
        closed = min(math.fsum(a.spent for a in accounts if a.period is None), spent)
        spent = max([closed, *by_period.values()])
        committed = max([spent, *(ledger.in_period(space, period) for period in named)])
        left = np.full(len(left), cap)
    jobs_left = np.bincount(np.minimum(left[:units] // job_cost, MAX_JOBS_COUNTED).astype(np.intp))
    last_year = ledger.last_year(space)
    year_spent = math.fsum(cost for _, cost in last_year)
    year_left = max(cost_of(policy.yearly_epsilon, delta) - year_spent, 0)
    return Budget(
        dataset=dataset.name,
        epsilon_spent=epsilon_of(spent, delta),
        epsilon_with_reserved=epsilon_of(committed, delta),
        epsilon_cap=policy.epsilon_total,
        epsilon_left=epsilon_of(min(left.max(), year_left), delta),
        share_left=float(left.mean() / cap),
        delta=delta,
        unit=get_task(dataset.task).unit,
        c=min((account.colluders for account in accounts), default=None),
        units=units,
        kind=space.kind,
        job_epsilon=epsilon_of(job_cost, delta),
        units_by_jobs_left={jobs: count for jobs, count in enumerate(jobs_left.tolist()) if count},
        jobs_left_this_year=int(year_left // job_cost),
        epsilon_last_year=epsilon_of(year_spent, delta),
        epsilon_per_year=policy.yearly_epsilon,
        next_expiry=_day(last_year[0][0]) if last_year else None,
        period=length,
        epsilon_by_period={period: epsilon_of(cost, delta) for period, cost in by_period.items()},
        epsilon_all_periods=epsilon_of(costs.spent.max(), delta),
        up_to_date=spans is not None,
    )


def _parts(period: Period, length: str) -> set[Period]:
    """The periods of this length that it touches."""
    return {Period(period.first_month + month, 1).widened(length) for month in range(period.months)}


def _day(seconds: float) -> str | None:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d}" if math.isfinite(seconds) else None


@dataclass(frozen=True, kw_only=True)
class JobCost:
    job: int
    dataset: str
    accepted: str | None
    last_release: str | None
    period: str | None
    open: bool
    releases: int
    epsilon_spent: float
    epsilon_reserved: float
    delta: float
    unit: str
    c: int


def job_costs(home: Home) -> list[JobCost]:
    delta, registrations = home.policy.delta, home.ledger.record().registrations
    return [
        JobCost(
            job=account.number,
            dataset=account.dataset,
            accepted=_day(account.accepted.timestamp()),
            last_release=_day(account.last_release),
            period=str(account.period) if account.period else None,
            open=account.open,
            releases=account.releases,
            epsilon_spent=epsilon_of(account.spent, delta),
            epsilon_reserved=epsilon_of(account.committed, delta),
            delta=delta,
            unit=get_task(registrations[account.dataset]["task"]).unit,
            c=account.colluders,
        )
        for account in home.ledger.accounts().values()
    ]


def charges_in_words(home: Home) -> list[str]:
    """One sentence for each time that peers showed this silo a total which it had signed and forgotten."""
    return [
        f"On {_day(charge.time)} peers showed that "
        f"{'a second copy of this silo was running' if charge.second_copy else 'this silo was restored'}. "
        f"All users and series that it held then were charged epsilon "
        f"{epsilon_of(charge.cost, home.policy.delta):.3g} for the jobs that it did not know of."
        for charge in home.ledger.charges()
    ]


def in_words(budget: Budget) -> list[str]:
    """A heading, then indented sentences."""
    one, many = {"user": ("user", "users"), "series": ("series", "series")}.get(
        budget.kind or "", ("user or series", "users or series")
    )
    spent, cap = f"epsilon {budget.epsilon_spent:.3g}", f"{budget.epsilon_cap:g}"
    if budget.period:
        lines = [
            f"The most that any {one} has spent in one {budget.period} is {spent}, of {cap}.",
            f"Over all its periods together, that is epsilon {budget.epsilon_all_periods:.3g}.",
            *(f"  {period}: epsilon {epsilon:.3g}" for period, epsilon in budget.epsilon_by_period.items()),
            f"At epsilon {budget.job_epsilon:.3g} a job, in a new {budget.period}:",
        ]
    else:
        lines = [f"The most that any {one} has spent is {spent}, of {cap} for life."]
        if budget.epsilon_with_reserved > budget.epsilon_spent:
            lines.append(f"With what open jobs have reserved, it is {budget.epsilon_with_reserved:.3g}.")
        lines += [f"At epsilon {budget.job_epsilon:.3g} a job:"] if budget.units else []
    lines += [
        f"  {count:,} {one if count == 1 else many} can pay for {_more_jobs(jobs)}"
        for jobs, count in sorted(budget.units_by_jobs_left.items(), reverse=True)
    ]
    lines.append(
        f"Jobs in the last 365 days come to epsilon {budget.epsilon_last_year:.3g}, of "
        f"{budget.epsilon_per_year:g} a year. That allows {_more_jobs(budget.jobs_left_this_year)} now."
    )
    if budget.next_expiry:
        lines.append(f"The oldest of them stops counting on {budget.next_expiry}.")
    if not budget.up_to_date:
        lines.append("The file cannot be read, so these figures are from the agent's last reading.")
    conditions = f"delta {budget.delta:g}, unit: {budget.unit}, c = {budget.c or 'that of each job'}"
    heading = f"{budget.dataset}: {budget.units:,} {one if budget.units == 1 else many} ({conditions})"
    return [heading, *(f"  {line}" for line in lines)]


def _more_jobs(count: int) -> str:
    if count >= MAX_JOBS_COUNTED:
        return f"{MAX_JOBS_COUNTED} or more jobs"
    return f"{count or 'no'} more job{'s' * (count != 1)}"
