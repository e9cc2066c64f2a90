"""Whether to take part. Every answer here follows from the job, the policy and the ledger alone."""

from collections.abc import Sequence
from datetime import UTC, datetime

from fedkg.engine.spec import MAX_SILOS, JobSpec, cohort_is_safe
from fedkg.privacy.accounting import cost_of, guarantee_of
from fedkg_crypto.hashing import sha256
from fedkg_crypto.identity import Identity
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.home import Home
from fedkg_silo.refusal import Refusal, refusing
from fedkg_silo.registry import Dataset

_LONGEST_SPEC = 1 << 16


def read_spec(text: bytes) -> JobSpec:
    if len(text) > _LONGEST_SPEC:
        raise Refusal(wire.MALFORMED, "the job is too long")
    with refusing(wire.MALFORMED):
        return JobSpec.from_bytes(text)


def dataset_for(home: Home, spec: JobSpec) -> Dataset:
    dataset = home.registry.now().datasets.get(spec.dataset)
    if dataset is None or dataset.task != spec.task or not home.policy.offers(spec.task, spec.dataset):
        raise Refusal(wire.NOT_ON_OFFER)
    with refusing(wire.VERSION):
        spec.check_versions()
    return dataset


def admit(home: Home, text: bytes) -> JobSpec:
    """Accept a job and reserve its cost, which the silo works out itself. Accepting twice changes nothing."""
    job, spec, policy = sha256(text), read_spec(text), home.policy
    dataset_for(home, spec)
    with refusing(wire.MALFORMED):
        cost = spec.cost_of(spec.steps)
    if cost > cost_of(policy.epsilon_per_job, policy.delta):
        raise Refusal(wire.OVER_JOB_CAP)
    if spec.colluders < policy.least_colluders:
        raise Refusal(wire.TOO_FEW_COLLUDERS)
    if policy.approve_jobs and job.hex() not in home.registry.now().approved:
        if job.hex() not in home.registry.now().offers:
            privacy = str(guarantee_of(spec, cost, policy.delta))
            home.journal.append(
                "offer", job=job.hex(), number=spec.number, dataset=spec.dataset, privacy=privacy
            )
        raise Refusal(wire.AWAITING_APPROVAL)
    cap = cost_of(policy.epsilon_total, policy.delta)
    home.ledger.reserve(
        job, number=spec.number, dataset=spec.dataset, colluders=spec.colluders, cost=cost, cap=cap
    )
    return spec


def check_cohort(home: Home, spec: JobSpec, members: Sequence[Identity]) -> None:
    """Checked when a cohort forms and again at each step, so that a change of mind holds at once."""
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
