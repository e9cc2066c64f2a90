"""Whether to take part. Every answer here follows from the job, the policy and the public record alone."""

import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

from fedkg.engine.periods import MONTHS, Period
from fedkg.engine.spec import MAX_SILOS, JobSpec, cohort_is_safe, third_of
from fedkg.privacy.accounting import cost_of, guarantee_of
from fedkg.tables.names import key, shown
from fedkg.task.query import QueryTask, reader_of
from fedkg.task.registry import get_task, usable_tasks
from fedkg_crypto.hashing import sha256
from fedkg_crypto.identity import Identity
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.home import Home
from fedkg_silo.id_space import IdSpace
from fedkg_silo.ledger import ROUNDING, now
from fedkg_silo.policy import Policy
from fedkg_silo.refusal import Refusal, refusing
from fedkg_silo.registry import Dataset

_LONGEST_SPEC = 1 << 16
_DAY_S = 86_400


def read_spec(text: bytes) -> JobSpec:
    if len(text) > _LONGEST_SPEC:
        raise Refusal(wire.MALFORMED, "the job is too long")
    with refusing(wire.MALFORMED):
        return JobSpec.from_bytes(text)


def least_colluders(home: Home) -> int:
    """The minimum c. It follows the silo's own roster, since the coordinator's could be made up."""
    return max(third_of(len(home.registry.now().trusted) + 1), home.policy.least_colluders)


def _query_tasks(dataset: Dataset) -> list[str]:
    readable = reader_of(dataset.task, dataset.options).has_named_columns
    return [task.name for task in usable_tasks() if readable and isinstance(task, QueryTask)]


def tasks_on_offer(policy: Policy, dataset: Dataset) -> list[str]:
    """Registering data is consent to its own task alone. The policy must allow queries of it."""
    queries = _query_tasks(dataset) if dataset.name in (policy.query_datasets or ()) else []
    return [task for task in dict.fromkeys([dataset.task, *queries]) if policy.offers(task, dataset.name)]


def _check_columns(dataset: Dataset, spec: JobSpec) -> None:
    """By the header that was registered, so that no row decides a refusal."""
    task, columns = get_task(spec.task), dataset.options.get("columns", {})
    for name in task.required_columns(spec.task_settings()):
        if key(name) not in map(key, columns):
            remedy = "if it has another name there, register the file again with --column"
            raise Refusal(wire.NO_SUCH_COLUMN, f"{dataset.name} has no column {shown(name)}; {remedy}")
    if not isinstance(task, QueryTask):
        return
    reader = reader_of(dataset.task, dataset.options)
    if spec.period and not reader.has_dates:
        raise Refusal(wire.NO_SUCH_COLUMN, f"the job names a period, and {dataset.name} has no dates")
    for name, kind in task.wanted_columns(spec.task_settings()):
        if not reader.find_column(columns, name, kind):
            raise Refusal(wire.NO_SUCH_COLUMN, f"{dataset.name} has no {kind} column {shown(name)}")


def check_job(home: Home, job: bytes, spec: JobSpec, *, finished: bool = False) -> float:
    """The job's cost, as the silo works it out. Raises unless the policy, as it is now, allows the job.

    This is checked at admission, at every step, and before a `finished` job's model is taken.
    """
    policy, decisions, ledger = home.policy, home.registry.now(), home.ledger
    dataset = decisions.datasets.get(spec.dataset)
    if dataset is None or not policy.offers(spec.task, spec.dataset):
        raise Refusal(wire.NOT_ON_OFFER)
    if spec.task not in tasks_on_offer(policy, dataset):
        if spec.task in _query_tasks(dataset):
            remedy = (
                f'to answer {spec.task} jobs, add "{dataset.name}" to query_datasets in {home.policy_path}'
            )
            raise Refusal(wire.NOT_OPEN_TO_QUERIES, remedy)
        raise Refusal(wire.NOT_ON_OFFER)
    with refusing(wire.VERSION):
        spec.check_versions(finished=finished)
    if spec.colluders < least_colluders(home):
        raise Refusal(wire.TOO_FEW_COLLUDERS)
    if spec.groups > policy.max_groups:
        raise Refusal(wire.TOO_MANY_GROUPS)
    with refusing(wire.MALFORMED):
        steps = spec.steps
    if len(steps) > policy.max_steps:
        raise Refusal(wire.TOO_MANY_STEPS)
    _check_columns(dataset, spec)
    cost = spec.cost_of(steps)
    if cost > cost_of(policy.epsilon_per_job, policy.delta):
        raise Refusal(wire.OVER_JOB_CAP)
    _check_budget(home, home.id_space(dataset), job, spec, cost * ROUNDING)
    if ledger.jobs_in_day_before(job) >= policy.jobs_per_day:
        raise Refusal(wire.TOO_MANY_JOBS)
    if policy.approve_jobs and job.hex() not in decisions.approved:
        if job.hex() not in decisions.offers:
            privacy = str(guarantee_of(spec, cost, policy.delta))
            home.journal.append(
                "offer", job=job.hex(), number=spec.number, dataset=spec.dataset, privacy=privacy
            )
        raise Refusal(wire.AWAITING_APPROVAL)
    return cost


def _check_budget(home: Home, space: IdSpace, job: bytes, spec: JobSpec, cost: float) -> None:
    policy, ledger, account = home.policy, home.ledger, home.ledger.accounts().get(job)
    cap, unreserved = cost_of(policy.epsilon_total, policy.delta), 0.0 if account else cost
    if cost > cap:
        raise Refusal(
            wire.OVER_TOTAL_CAP, "the job costs more than epsilon_total, so nobody could pay for it"
        )
    yearly = cost_of(policy.yearly_epsilon_for_open_jobs if account else policy.yearly_epsilon, policy.delta)
    if math.fsum(each for _, each in ledger.last_year(space)) + unreserved > yearly:
        raise Refusal(wire.OVER_TOTAL_CAP, "the job would take the last 365 days over epsilon_per_year")
    if spec.period:
        if not get_task(spec.task).has_dates:
            raise Refusal(wire.MALFORMED, "the job names a period, and its task has no dates")
        if Period.parse(spec.period).start > now():
            raise Refusal(wire.PERIOD_CLOSED, "the job's period has not begun")
    period = paying_period(home, spec)
    if account and account.per_period != bool(period):
        raise Refusal(wire.NEEDS_PERIOD, "the policy's periods have changed since the job was accepted")
    if period and ledger.whole_history_read_until(space) >= period.start:
        raise Refusal(wire.PERIOD_CLOSED, f"a job on the whole history has read {period}")
    if period and ledger.in_period(space, period) + unreserved > cap:
        raise Refusal(wire.OVER_TOTAL_CAP, f"the job would take {period} over epsilon_total")


def paying_period(home: Home, spec: JobSpec) -> Period | None:
    """The period whose budget pays for the job. None where each unit pays from its lifetime budget."""
    if not (length := home.policy.period_length(spec.dataset)):
        return None
    if spec.period is None or (named := Period.parse(spec.period)).months > MONTHS[length]:
        raise Refusal(wire.NEEDS_PERIOD, f"jobs on {spec.dataset} must name a period of at most a {length}")
    return named.widened(length)


def limits_of(home: Home, dataset: Dataset, task: str) -> wire.Dataset:
    """What the coordinator is told, so that it can plan jobs that will be accepted."""
    policy, last_year = home.policy, home.ledger.last_year(home.id_space(dataset))
    yearly = cost_of(policy.yearly_epsilon, policy.delta)
    by_day: dict[float, float] = defaultdict(float)
    for expiry, cost in last_year:
        if math.isfinite(expiry):
            by_day[math.ceil(expiry / _DAY_S) * _DAY_S] += cost
    return wire.Dataset(
        task=task,
        name=dataset.name,
        cost_left=max(yearly - math.fsum(cost for _, cost in last_year), 0),
        cost_per_year=yearly,
        cost_cap=cost_of(policy.epsilon_total, policy.delta),
        cost_per_job=cost_of(policy.epsilon_per_job, policy.delta),
        expiries=[wire.Expiry(time=time, cost=cost) for time, cost in by_day.items()],
        period=policy.period_length(dataset.name) or "",
    )


def admit(home: Home, text: bytes) -> JobSpec:
    """Accept a job and reserve its cost. Accepting twice changes nothing."""
    from fedkg.engine.task_check import require_sound  # Loads torch, which only an agent needs.

    job, spec = sha256(text), read_spec(text)
    cost = check_job(home, job, spec)
    receipt = home.ledger.receipts(spec.dataset).get(job)
    if receipt and receipt.final:
        raise Refusal(wire.JOB_ENDED)
    with refusing(wire.UNSOUND_TASK):
        require_sound(get_task(spec.task))
    home.ledger.reserve(
        job,
        number=spec.number,
        space=home.id_space(home.registry.now().even_if_removed(spec.dataset)),
        colluders=spec.colluders,
        cost=cost,
        period=spec.period,
        per_period=paying_period(home, spec) is not None,
    )
    return spec


def check_cohort(home: Home, spec: JobSpec, members: Sequence[Identity]) -> None:
    """Checked when a cohort forms and again at each step, so that a tightened policy holds at once."""
    policy, size = home.policy, len(set(members))
    if size > MAX_SILOS or size != len(members):
        raise Refusal(wire.BAD_KEYS, "the member list is too long, or names a key twice")
    safe = cohort_is_safe(size, spec.colluders, pairs=policy.least_cohort == 2)
    if not safe or size < max(policy.least_cohort, spec.least_cohort):
        raise Refusal(wire.COHORT_TOO_SMALL)
    approved = {home.identity_key.identity.fingerprint, *home.registry.now().trusted}
    if strangers := {member.fingerprint for member in members} - approved:
        raise Refusal(wire.UNAPPROVED_MEMBER, f"the cohort holds {min(strangers)}, which is not trusted")
    if not policy.is_open(datetime.now(UTC)):
        raise Refusal(wire.OUTSIDE_HOURS)
