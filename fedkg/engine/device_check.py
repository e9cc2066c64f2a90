"""A GPU is used for a task only after its units have been shown to be independent there."""

import logging
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch

from fedkg.engine.independence import worst_effect
from fedkg.engine.planning import plan_job
from fedkg.privacy.device import CPU, available_gpu
from fedkg.task.base import Task
from fedkg.task.data_folder import public_file, silo_files

log = logging.getLogger(__name__)

_TRIAL_SIZES = (16, 16, 16, 300)


@cache
def checked_device(task: Task) -> torch.device:
    """The check reads only the task's synthetic example, so the choice says nothing about a silo's data."""
    if (gpu := available_gpu()) is None:
        return CPU
    try:
        _check(task, gpu)
    except Exception as error:
        log.warning("%s will use the CPU, because %s failed its check: %s", task.name, gpu, error)
        return CPU
    return gpu


def _check(task: Task, device: torch.device) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = task.write_demo_data(folder)
        table = task.read(next(iter(silo_files(folder).values())))
        job = plan_job(task, [table] * 3, public_file(task, folder), settings=settings)
    units, state = job.units(table), job.start().for_silos.state
    if worst_effect(job, units, _TRIAL_SIZES, np.random.default_rng(0), device).coupling:
        raise ValueError("a unit's gradient there depends on the other units")
    # Units that cannot be computed at all are independent too.
    for step in (step for step in job.spec.steps if step.in_stage == 0):
        query = step.stage.query(job.context, state)
        here, there = (
            job.population(units, secret=b"", device=each).clipped_sum(step, state, query)
            for each in (CPU, device)
        )
        if np.linalg.norm(here - there) > 0.01 * np.linalg.norm(here):
            raise ValueError(f"its sums in the stage {step.stage.name} are not the CPU's")
