"""What lost steps cost a job, and when it pauses itself for them. Nothing here does I/O."""

from collections.abc import Iterable

from fedkg.engine.spec import JobSpec

MAX_LOST_SHARE = 0.1
_ROUNDING = 1e-9


def lost_share(spec: JobSpec, lost: Iterable[int]) -> float:
    """The part of the job's mu² that the steps with these indices took."""
    return spec.cost_of(spec.steps[index] for index in lost) / spec.cost


def must_pause(spec: JobSpec, share: float, next_step: int) -> bool:
    """Whether one more loss could take the lost `share` past the limit."""
    return any(share + step.share > MAX_LOST_SHARE + _ROUNDING for step in spec.steps[next_step:])
