"""The jobs that a silo's models descend from.

A personal model descends from the one before it, and the coordinator may lie about a shared model's
ancestors. So a card covers every job on the data set that the silo knows of, or more if more was declared.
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
    accounts = home.ledger.accounts().items()
    released = {job: Lineage(a.spent, a.colluders) for job, a in accounts if a.dataset == dataset}
    return released | {job: receipt.lineage for job, receipt in home.ledger.receipts(dataset).items()}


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
