"""How much a job adds to what earlier jobs knew, which decides how far it may move their weights.

A stage's information is the inverse variance of its mean per unit: units² x mu². Gradient noise stays in the
weights in proportion to the learning rate, so a rate scaled by new / (new + old) is inverse-variance
weighting. Only a job that starts from another keeps these tensors.
"""

from collections.abc import Sequence

import torch

from fedkg.engine.history import StepRecord
from fedkg.engine.spec import JobSpec
from fedkg.task.context import Context
from fedkg.task.earlier import Earlier
from fedkg.task.optimisers import STEP_SCALE
from fedkg.task.stage import COORDINATOR_ONLY, State, Step, Total

_INHERITED = f"{COORDINATOR_ONLY}information.inherited."
_UNITS = f"{COORDINATOR_ONLY}information.units"
"""This job's released counts of units, summed with the steps' shares as weights, and the weights' sum."""

# Users and their habits change, so the past counts as no more than this many jobs like the last.
_MEMORY_JOBS = 10


def finished(spec: JobSpec, context: Context, state: State, history: Sequence[StepRecord]) -> Earlier:
    """A finished job, with its own information added to what it inherited."""
    summed = [(spec.steps[each.index], each.metrics["units"]) for each in history if "units" in each.metrics]
    shares = sum(step.share for step, _ in summed)
    units = max(sum(step.share * count for step, count in summed) / shares, 0) if summed else 0.0
    costs: dict[str, float] = {}
    for step, _ in summed:
        costs[step.stage.name] = costs.get(step.stage.name, 0) + spec.cost * step.share
    state = dict(state)
    for stage, cost in costs.items():
        old, new = float(state.get(_INHERITED + stage, 0)), units**2 * cost
        state[_INHERITED + stage] = _scalar(min(old + new, max(old, _MEMORY_JOBS * new)))
    surplus = spec.least_cohort / (spec.least_cohort - spec.colluders)
    deviations = {stage: (surplus / cost) ** 0.5 for stage, cost in costs.items()}
    return Earlier(context=context, state=state, units=units, deviations=deviations)


def inherited(spec: JobSpec, earlier: Earlier) -> State:
    """A stage that the earlier job did not have inherits nothing, and so takes full steps."""
    names = {_INHERITED + step.stage.name for step in spec.steps} & earlier.state.keys()
    return {_UNITS: torch.zeros(2, dtype=torch.float64), **{name: earlier.state[name] for name in names}}


def with_step_scale(spec: JobSpec, step: Step, state: State, total: Total | None) -> State:
    """One step's count of units is noisy, so this goes by the job's mean so far."""
    if _UNITS not in state:
        return state
    sums = state[_UNITS] if total is None else state[_UNITS] + step.share * torch.tensor([total.units, 1])
    units = float((sums[0] / sums[1]).nan_to_num().clamp(min=0))
    old = float(state.get(_INHERITED + step.stage.name, 0))
    new = units**2 * spec.cost * step.share * step.stage.total_steps
    return {**state, _UNITS: sums, STEP_SCALE: _scalar(new / (new + old) if old else 1)}


def _scalar(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64)
