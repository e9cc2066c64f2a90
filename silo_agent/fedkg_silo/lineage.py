"""The jobs that a silo's models descend from.

A personal model descends from the one before it, and the coordinator may lie about a shared model's
ancestors. It may even start a job from the model of another data set that holds the same users. So a card
covers every job of the task that the silo knows of, or more if more was declared.
"""

from fedkg.engine.spec import MAX_SILOS, JobSpec
from fedkg.privacy.lineage import Lineage
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.home import Home
from fedkg_silo.ledger import Receipt
from fedkg_silo.refusal import Refusal

# In mu², about epsilon 300. Far beyond it, the accountant cannot work an epsilon out.
_MAX_COST = 400


def whole_job(spec: JobSpec) -> Lineage:
    return Lineage(spec.cost_of(spec.steps), spec.colluders)


def known_jobs(home: Home, dataset: str) -> dict[bytes, Lineage]:
    """By hash: what the silo released for each job or, if it received the model, the whole job."""
    accounts, datasets = home.ledger.accounts().items(), home.registry.now().datasets
    names = [name for name, other in datasets.items() if other.task == datasets[dataset].task]
    released = {job: Lineage(a.spent, a.colluders) for job, a in accounts if a.dataset in names}
    return released | {
        job: each.lineage for name in names for job, each in home.ledger.receipts(name).items()
    }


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
