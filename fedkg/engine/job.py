"""A job made ready to run, and the coordinator's half of a step. Nothing here does I/O."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedkg.engine import information
from fedkg.engine.bounds import Bounds
from fedkg.engine.history import StepRecord
from fedkg.engine.periods import Period
from fedkg.engine.snapshot import Snapshot
from fedkg.engine.spec import JobSpec
from fedkg.errors import RefusedError
from fedkg.privacy.clipping import read_total, vector_size, whole_clip
from fedkg.privacy.params import ReleaseParams, choose_params
from fedkg.privacy.population import Population
from fedkg.task.context import Context
from fedkg.task.earlier import Earlier
from fedkg.task.query import QueryTask
from fedkg.task.registry import get_task
from fedkg.task.stage import METRIC, Query, State, Statistic, Step, Total
from fedkg.task.units import Units
from fedkg_crypto.hashing import sha256
from fedkg_crypto.secure_sum import RunningSum


@dataclass(frozen=True)
class StepRequest:
    """What one step asks of every member. Each side works it out for itself, from public things alone."""

    step: Step
    model: Snapshot
    query: Query
    params: ReleaseParams


class Job:
    def __init__(self, spec: JobSpec, public: bytes) -> None:
        if sha256(public).hex() != spec.public:
            raise RefusedError("the public table is not the one that the job pins")
        self.spec, self.public = spec, public
        self.task = get_task(spec.task)
        self.context = Context(
            settings=spec.task_settings(), public=self.task.open_public(public), seed=spec.seed
        )
        self.bounds = Bounds(self.task.state_bounds())

    def start(self, earlier: Earlier | None = None) -> Snapshot:
        state = self.task.initial_state(self.context, earlier)
        if earlier:
            state = {**state, **information.inherited(self.spec, earlier)}
        return Snapshot().followed_by(self.bounds.clamp(state, unless_in={}))

    def as_earlier(self, state: State, history: Sequence[StepRecord]) -> Earlier:
        """This job, once it has finished, for another to start from."""
        return information.finished(self.spec, self.context, state, history)

    def adopt(self, registered_for: str, table: Any) -> Any:
        """A data set's table as this job's task takes it."""
        task = self.task
        return task.borrow(get_task(registered_for), table) if isinstance(task, QueryTask) else table

    def units(self, table: Any) -> Units:
        return self.task.units(self.rows_read(table), self.context)

    def rows_read(self, table: Any) -> Any:
        """The table, cut to the job's period if it names one."""
        if self.spec.period is None:
            return table
        period = Period.parse(self.spec.period)
        return self.task.within(table, period.start, period.end)

    def population(self, units: Units, *, secret: bytes, **options: Any) -> Population:
        """`secret` keys every unit's draws. `options` are those of `Population`."""
        return Population(self.context, units, secret=secret, groups=self.spec.groups, **options)

    def request(self, step: Step, snapshot: Snapshot, members: int) -> StepRequest:
        """Raises if the sum could overflow."""
        model = snapshot.for_silos
        query = step.stage.query(self.context, model.state)
        params = choose_params(
            step=step.index,
            group=step.group,
            size=vector_size(query),
            members=members,
            colluders=self.spec.colluders,
            clip=whole_clip(step.stage.clip),
            cost=self.spec.cost * step.share,
            max_units=self.spec.max_units,
        )
        return StepRequest(step, model, query, params)

    def expected_errors(self, members: int) -> list[str]:
        """Describes a statistics job's errors, if this many silos take part and no step is lost."""
        if not isinstance(self.task, QueryTask):
            return []
        deviations = {
            first.step.stage.name: first.params.total_deviation / math.sqrt(first.step.stage.total_steps)
            for first in self.first_requests(self.start(), members)
        }
        return self.task.expected_errors(self.context, deviations)

    def first_requests(self, snapshot: Snapshot, members: int) -> list[StepRequest]:
        """One for each stage."""
        return [self.request(step, snapshot, members) for step in self.spec.steps if step.in_stage == 0]


@dataclass(frozen=True)
class Summed:
    """All members' releases for one request, added up."""

    request: StepRequest
    words: RunningSum
    members: Collection[str] = ()
    """Their names, where the cohort may change."""


def advance(job: Job, step: Step, snapshot: Snapshot, summed: Summed | None) -> tuple[Snapshot, StepRecord]:
    """The state after a step, which was lost if `summed` is None. Raises if the masks did not cancel."""
    total, metrics = None, {}
    if summed:
        query, params = summed.request.query, summed.request.params
        total = read_total(
            query, summed.words.total(grid=params.grid), step.stage.clip, params.total_deviation
        )
        cohort = sha256(" ".join(sorted(summed.members)).encode())[:8].hex()
        total = replace(total, members=params.members, cohort=cohort)
        metrics = _metrics(query, total)
    state = information.with_step_scale(job.spec, step, snapshot.state, total)
    state = job.bounds.clamp(
        step.stage.apply_update(job.context, step, state, total), unless_in=snapshot.state
    )
    metrics |= {
        name.removeprefix(METRIC): float(tensor)
        for name, tensor in state.items()
        if name.startswith(METRIC) and tensor is not snapshot.state.get(name) and tensor.isfinite()
    }
    record = StepRecord(step.index, step.stage.name, step.round, total is None, metrics)
    return snapshot.followed_by(state), record


def _metrics(query: Query, total: Total) -> dict[str, float]:
    noise_power = total.deviation**2 * len(total.vector)
    signal_power = max(float(total.vector.double().square().sum()) - noise_power, 0)
    metrics = {
        "units": total.units,
        "clipped": total.clipped,
        "signal_to_noise": math.sqrt(signal_power / noise_power),
    }
    return metrics if isinstance(query, Statistic) else metrics | {"loss": total.loss}
