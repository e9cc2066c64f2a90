"""Whether to take part. Every answer here follows from the job, the policy and the ledger alone."""

from collections.abc import Sequence
from datetime import UTC, datetime

from fedkg.engine.spec import MAX_SILOS, JobSpec, cohort_is_safe, third_of
from fedkg.privacy.accounting import cost_of, guarantee_of
from fedkg_crypto.hashing import sha256
from fedkg_crypto.identity import Identity
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.home import Home
from fedkg_silo.refusal import Refusal, refusing

_LONGEST_SPEC = 1 << 16


def read_spec(text: bytes) -> JobSpec:
    if len(text) > _LONGEST_SPEC:
        raise Refusal(wire.MALFORMED, "the job is too long")
    with refusing(wire.MALFORMED):
        return JobSpec.from_bytes(text)


def least_colluders(home: Home) -> int:
    """The floor on c. It follows the silo's own roster, since the coordinator's could be made up."""
    return max(third_of(len(home.registry.now().trusted) + 1), home.policy.least_colluders)


def check_job(home: Home, job: bytes, spec: JobSpec, *, finished: bool = False) -> float:
    """The job's cost, as the silo works it out. Raises unless the policy, as it is now, allows the job.

    This is checked at admission, at every step, and before a `finished` job's model is taken.
    """
    policy, decisions, ledger = home.policy, home.registry.now(), home.ledger
    dataset = decisions.datasets.get(spec.dataset)
    if dataset is None or dataset.task != spec.task or not policy.offers(spec.task, spec.dataset):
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
    cost = spec.cost_of(steps)
    if cost > cost_of(policy.epsilon_per_job, policy.delta):
        raise Refusal(wire.OVER_JOB_CAP)
    unreserved = 0.0 if job in ledger.accounts() else cost
    if ledger.committed(spec.dataset) + unreserved > cost_of(policy.epsilon_total, policy.delta):
        raise Refusal(wire.OVER_TOTAL_CAP)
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


def admit(home: Home, text: bytes) -> JobSpec:
    """Accept a job and reserve its cost. Accepting twice changes nothing."""
    job, spec = sha256(text), read_spec(text)
    cost, cap = check_job(home, job, spec), cost_of(home.policy.epsilon_total, home.policy.delta)
    receipt = home.ledger.receipts(spec.dataset).get(job)
    if receipt and receipt.final:
        raise Refusal(wire.JOB_ENDED)
    home.ledger.reserve(
        job, number=spec.number, dataset=spec.dataset, colluders=spec.colluders, cost=cost, cap=cap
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
