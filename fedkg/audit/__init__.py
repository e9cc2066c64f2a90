"""An empirical audit of the installed release path. It can refute a claimed epsilon, but never prove one."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedkg.audit import canaries, neighbours
from fedkg.privacy.accounting import epsilon_of, guarantee_of
from fedkg.privacy.guarantee import Guarantee
from fedkg.simulation import Progress, plan_job
from fedkg.tables.options import ReadOptions
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.registry import get_task

# In units of the clip. Sums of the same vectors in another order differ by far less.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Audit:
    claimed: Guarantee
    lower_bounds: Mapping[str, float]
    """On epsilon, by attack. They hold together with 95% confidence."""
    coupling: float
    """The most that removing one unit moved the other units' sum, in units of the clip."""

    @property
    def faults(self) -> list[str]:
        faults = [name for name, bound in self.lower_bounds.items() if not bound <= self.claimed.epsilon]
        return faults if self.coupling <= _ROUNDING else [*faults, "units depend on each other"]


def audit(
    task: str,
    data: Path,
    *,
    epsilon: float = 4.0,
    runs: int = 10,
    settings: Mapping[str, Any] | None = None,
    options: ReadOptions | None = None,
    progress: Progress = lambda *_: None,
) -> Audit:
    """Attack the job that `simulate` would run on the first silo of a data folder, in a cohort of four."""
    kind = get_task(task)
    table = kind.read(next(iter(silo_files(data).values())), options)
    tables, public = [table] * canaries.MEMBERS, public_file(kind, data)
    job = plan_job(kind, tables, public, options, settings=settings or {}, epsilon=epsilon)
    guesses = []
    for run in range(runs):
        progress(run, runs + 1, "canaries")
        guesses.append(canaries.attack(job))
    progress(runs, runs + 1, "real units")
    cost, coupling = neighbours.compare(job, table)
    progress(runs + 1, runs + 1, "done")
    costs = canaries.least_costs(guesses) | {"one real unit": cost}
    claimed = guarantee_of(job.spec, job.spec.cost_of(job.spec.steps))
    return Audit(claimed, {name: epsilon_of(cost, claimed.delta) for name, cost in costs.items()}, coupling)
