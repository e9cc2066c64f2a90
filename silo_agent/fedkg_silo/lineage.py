"""The jobs that a silo's models descend from.

A personal model descends from the one before it, and the coordinator may lie about a shared model's
ancestors. It may even start a job from the model of another data set that holds the same users. So a card
covers every job of the task that the silo knows of, or more if more was declared.
"""

import math

from fedkg.engine.spec import MAX_SILOS, JobSpec
from fedkg.privacy.accounting import lineage_guarantee
from fedkg.privacy.guarantee import Guarantee
from fedkg.privacy.lineage import Lineage
from fedkg.task.registry import get_task
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.home import Home
from fedkg_silo.ledger import Receipt
from fedkg_silo.refusal import Refusal
from fedkg_silo.registry import Dataset

# In mu², about epsilon 300. Far beyond it, the accountant cannot work an epsilon out.
_MAX_COST = 400


def whole_job(spec: JobSpec) -> Lineage:
    return Lineage(spec.cost_of(spec.steps), spec.colluders)


def known_jobs(home: Home, dataset: str) -> dict[bytes, Lineage]:
    """By hash: what the silo released for each job or, if it received the model, the whole job.

    Jobs that a restored silo has forgotten count as what it was charged for them, at the lowest c.
    """
    ledger, registrations = home.ledger, dict(home.ledger.record().registrations)
    names = [name for name, other in registrations.items() if other["task"] == registrations[dataset]["task"]]
    lost = {b"charge %d" % at: Lineage(each.cost, 1) for at, each in enumerate(ledger.charges())}
    released = {
        job: Lineage(a.spent, a.colluders) for job, a in ledger.accounts().items() if a.dataset in names
    }
    received = {job: each.lineage for name in names for job, each in ledger.receipts(name).items()}
    return lost | released | received


def own_units_lineage(home: Home, dataset: Dataset) -> Lineage:
    """What all jobs so far can have cost any one of this silo's own units, present or gone.

    Unlike a model's lineage it stops at the cap, since no unit was admitted beyond that. It cannot speak
    for other silos, whose caps are theirs. It reads only the public record.
    """
    accounts, charges = home.ledger.accounts_on(home.id_space(dataset)), home.ledger.charges()
    lost = Lineage.of(Lineage(charge.cost, 1) for charge in charges)
    sent = Lineage.of([lost, *(Lineage(account.spent, account.colluders) for account in accounts)])
    uncapped = math.fsum(a.spent for a in accounts if a.per_period or a.from_format_1)
    return Lineage(min(sent.cost, home.ledger.record().highest_cap + uncapped + lost.cost), sent.colluders)


def own_units_guarantee(home: Home, dataset: Dataset) -> Guarantee:
    lineage, unit = own_units_lineage(home, dataset), get_task(dataset.task).unit
    return lineage_guarantee(lineage, delta=home.policy.delta, unit=unit)


def read_declared(declared: wire.Lineage) -> Lineage:
    if declared.cost == 0:
        return Lineage()
    if not (0 < declared.cost <= _MAX_COST and 1 <= declared.colluders <= MAX_SILOS):
        raise Refusal(wire.MALFORMED, "the job's declared ancestors have an impossible cost or c")
    return Lineage(declared.cost, declared.colluders)


def receipt_for(home: Home, job: bytes, spec: JobSpec, declared: Lineage, *, final: bool) -> Receipt:
    """What to record before this job's shared model is stored or refitted on."""
    known, own = known_jobs(home, spec.dataset), whole_job(spec)
    recorded = known.pop(job, own)
    others = Lineage.of(known.values()).cost
    cost = max(own.cost + max(declared.cost - others, 0), recorded.cost)
    colluders = min(own.colluders, declared.colluders, recorded.colluders)
    if final and others + cost > _MAX_COST:
        raise Refusal(wire.OVER_TOTAL_CAP, "the jobs behind this model leave it no privacy")
    return Receipt(spec.dataset, Lineage(cost, colluders), final)
