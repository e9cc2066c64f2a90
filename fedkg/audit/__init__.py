"""An empirical audit of the installed release path. It can refute a claimed epsilon, but never prove one."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedkg.audit import canaries, cells, neighbours
from fedkg.engine.device_check import checked_device
from fedkg.engine.independence import worst_effect
from fedkg.engine.planning import plan_job
from fedkg.privacy.accounting import epsilon_of, guarantee_of
from fedkg.privacy.guarantee import Guarantee
from fedkg.simulation import Progress
from fedkg.tables.options import ReadOptions
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.registry import get_task

# How many units each hostile trial of a stage has, by the job's number of groups.
_TRIAL_SIZES = {1: (12, 12, 12, 12, 200), 3: (12, 12, 12, 12)}


@dataclass(frozen=True)
class Audit:
    claimed: Guarantee
    lower_bounds: Mapping[str, float]
    """On epsilon, by attack. They hold together with 95% confidence."""
    move: float
    """The most that one unit moved a sum under a crafted state, as a part of the clip."""
    coupling: float
    """The most that some units moved the other units' sum, as a part of the clip."""
    rows_shift: bool
    """Whether a unit's place in its batch depended on other units."""
    cells_spread: bool
    """Whether one unit's cells changed how another's were read."""

    @property
    def faults(self) -> list[str]:
        found = {name: not bound <= self.claimed.epsilon for name, bound in self.lower_bounds.items()} | {
            "a unit moves a sum by more than the clip": not self.move <= 1,
            "units depend on each other": self.coupling != 0 or self.rows_shift,
            "one unit's cells change how another's are read": self.cells_spread,
        }
        return [name for name, is_fault in found.items() if is_fault]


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
    kind, work = get_task(task), runs + 3
    table = kind.read(next(iter(silo_files(data).values())), options)
    tables, public = [table] * canaries.MEMBERS, public_file(kind, data)
    jobs = {
        groups: plan_job(
            kind, tables, public, options, settings=settings or {}, epsilon=epsilon, groups=groups
        )
        for groups in _TRIAL_SIZES
    }
    job, guesses = jobs[1], []
    for run in range(runs):
        progress(run, work, "canaries")
        guesses.append(canaries.attack(job))
    progress(runs, work, "real units")
    cost, coupling = neighbours.compare(job, table)
    progress(runs + 1, work, "crafted states")
    units, rng, device = job.units(table), np.random.default_rng(0), checked_device(kind)
    effects = [
        worst_effect(jobs[groups], units, sizes, rng, device) for groups, sizes in _TRIAL_SIZES.items()
    ]
    progress(runs + 2, work, "hostile cells")
    cells_spread = cells.hostile_cells_spread(kind)
    progress(work, work, "done")
    costs = canaries.least_costs(guesses) | {"one real unit": cost}
    claimed = guarantee_of(job.spec, job.spec.cost_of(job.spec.steps))
    return Audit(
        claimed=claimed,
        lower_bounds={name: epsilon_of(cost, claimed.delta) for name, cost in costs.items()},
        move=max(effect.move for effect in effects),
        coupling=max(coupling, *(effect.coupling for effect in effects)),
        rows_shift=neighbours.rows_shift(job, units),
        cells_spread=cells_spread,
    )
