"""Plans a job with no coordinator, for simulations and checks."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedkg.engine.job import Job
from fedkg.engine.spec import JobRequest
from fedkg.privacy.accounting import cost_of
from fedkg.tables.options import ReadOptions
from fedkg.task.base import Task


def plan_job(
    task: Task,
    tables: Sequence[Any],
    public: Any,
    options: ReadOptions | None = None,
    *,
    settings: Mapping[str, Any],
    **choices: Any,
) -> Job:
    """The job that an admin would submit for these silos. `choices` are fields of `JobRequest`."""
    settings = task.suggest_settings(tables, settings)
    least_cohort = 2 if len(tables) == 2 else None
    request = JobRequest.parse(
        {"task": task.name, "settings": settings, "least_cohort": least_cohort} | choices
    )
    packed = task.pack_public(public, options)
    cost = cost_of(request.epsilon, request.delta)
    return Job(request.fix(number=0, cost=cost, public=packed, roster_size=len(tables)), packed)
