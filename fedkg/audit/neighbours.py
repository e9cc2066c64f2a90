"""Takes real units out of a real table, one at a time, and sees how far each step's un-noised sum moves.

Canaries test the engine. This tests the task, whose units might read something of the whole silo.
"""

from typing import Any

import numpy as np

from fedkg.audit.canaries import MEMBERS
from fedkg.engine.job import Job
from fedkg.privacy.population import Population
from fedkg.simulation import private_steps
from fedkg.task.stage import Statistic, Step
from fedkg.task.units import Units

_UNITS = 60


def compare(job: Job, table: Any) -> tuple[float, float]:
    """The largest mu² that a unit had at the stated noise, and the most that one moved the others' sum."""
    ids = job.units(table).ids
    table = _only(job, table, set(ids[:: -(-len(ids) // _UNITS) or 1]))
    by_size = sorted(job.units(table), key=lambda unit: sum(rows.size for rows in unit.rows.values()))
    everyone = {unit.id for unit in by_size}
    chosen = {unit.id for unit in by_size[:1] + by_size[len(by_size) // 2 :][:1] + by_size[-1:]}

    def population(ids: set[str]) -> Population:
        return job.population(job.units(_only(job, table, ids)), secret=b"")

    whole, pairs = population(everyone), [(population(everyone - {c}), population({c})) for c in chosen]
    costs, coupling, snapshot = np.zeros(len(pairs)), 0.0, job.start()
    for step, following, _ in private_steps(job, [table, *[_only(job, table, set())] * (MEMBERS - 1)]):
        request, snapshot = job.request(step, snapshot, MEMBERS), following
        asked, params = (step, request.model.state, request.query), request.params
        with_all = whole.clipped_sum(*asked)
        for number, (others, alone) in enumerate(pairs):
            difference = with_all - others.clipped_sum(*asked)
            moved = difference / params.clip
            costs[number] += (
                params.cost * moved @ moved * (params.clip / params.grid / params.sensitivity) ** 2
            )
            coupling = max(
                coupling, float(np.linalg.norm(difference - alone.clipped_sum(*asked))) / params.clip
            )
    return float(costs.max(initial=0)), coupling


def _only(job: Job, table: Any, ids: set[str]) -> Any:
    return job.task.without(table, lambda unit: unit not in ids)


def rows_shift(job: Job, units: Units) -> bool:
    """Whether a unit's row or batch size changes when others leave.

    Kernels round by both, but crafted weights expose that only by chance.
    """
    state, count = job.start().for_silos.state, min(len(units), _UNITS)

    def slots(step: Step, chosen: range) -> set[tuple[int, int, int]]:
        batches = job.population(units.take(chosen), secret=b"audit").batches(step, state)
        return {(int(each.keys[row]), row, len(each)) for each in batches for row in each.used.tolist()}

    return any(
        not slots(step, range(1, count, 2)) <= slots(step, range(count))
        for step in job.spec.steps
        if step.in_stage == 0 and not isinstance(step.stage.query(job.context, state), Statistic)
    )
