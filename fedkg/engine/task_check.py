"""Tries a task on its own synthetic rows, and says how to mend what would let units see each other.

A task's code is trusted not to be malicious, but not to be right. No silo's rows are read here, so the
verdict says nothing about them, and may be told to the coordinator.
"""

import copy
import csv
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkg.engine.independence import Trial, crafted_state
from fedkg.engine.job import Job
from fedkg.engine.planning import plan_job
from fedkg.errors import FedkgError, RefusedError, is_out_of_memory
from fedkg.privacy import faults
from fedkg.privacy.batching import UnitBatch
from fedkg.privacy.device import CPU
from fedkg.privacy.dropout import KeyedDropout
from fedkg.privacy.gradients import trainable, unit_gradients
from fedkg.privacy.population import CACHE_BYTES
from fedkg.task.base import Task
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.installed import is_built_in
from fedkg.task.stage import Gradient, State, Step
from fedkg.task.units import Units

_UNITS = 32
_CRAFTED_STATES = 2
_SECRET = b"task check"
# Relative. Batches of different sizes round differently.
_TOLERANCE = 1e-3


def require_sound(task: Task) -> None:
    """Raises unless a user's task passes, which is tried once in a process. Tests cover fedkg's own."""
    if not is_built_in(task.name) and (fault := _fault_in(task)):
        raise RefusedError(fault)


@cache
def _fault_in(task: Task) -> str | None:
    try:
        list(check_task(task))
    except RefusedError as error:
        return str(error)
    return None


def check_task(task: Task) -> Iterator[str]:
    """Yields each property once it is shown, and raises `RefusedError` at the first fault."""
    if type(task).write_demo_data is Task.write_demo_data:
        raise RefusedError(f"the task {task.name} has no rows to be tried on; give it `write_demo_data`")
    with _trying(task, "reading its synthetic rows"), tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = task.write_demo_data(folder)
        file = next(iter(silo_files(folder).values()))
        table = task.read(file)
        job = plan_job(task, [table] * 3, public_file(task, folder), settings=settings)
        units = _some(job.units(table))
        _check_rows(job, units, table, file)
    yield "a user's rows do not depend on the other users'"
    with _trying(task, "its first state"):
        state = job.start().for_silos.state
        firsts = [_unsampled(step) for step in job.spec.steps if step.in_stage == 0]
    for step in firsts:
        with _trying(task, f"the stage {step.stage.name}"):
            for shown in _check_stage(job, step, state, units):
                yield f"{step.stage.name}: {shown}"


@contextmanager
def _trying(task: Task, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = error if isinstance(error, FedkgError) else f"{type(error).__name__}: {error}"
        raise RefusedError(f"the task {task.name} fails its check in {part}: {cause}") from error


def _some(units: Units) -> Units:
    """The largest and the smallest are among them, since each shape of inputs may take its own path."""
    by_size = np.argsort([sum(rows.size for rows in unit.rows.values()) for unit in units], kind="stable")
    return units.take(by_size[np.unique(np.linspace(0, len(units) - 1, min(len(units), _UNITS), dtype=int))])


def _unsampled(step: Step) -> Step:
    """A sample of so few units might be empty."""
    stage = copy.copy(step.stage)
    vars(stage)["sample_rate"] = lambda *_: 1.0
    return replace(step, stage=stage)


def _check_rows(job: Job, units: Units, table: Any, file: Path) -> None:
    """The other units are taken out of the table and, if a column names them, out of the file."""
    kept = {unit.id: unit.rows for unit in units.take(range(0, len(units), 2))}
    smaller = [job.task.without(table, lambda unit: unit not in kept)]
    _, column = job.task.unit_identity(table.options.columns)
    if column and file.suffix == ".csv":
        header, *rows = csv.reader(file.read_text("utf-8").splitlines(keepends=True))
        if rows := [row for row in rows if column in header and row[header.index(column)] in kept]:
            with file.open("w", encoding="utf-8", newline="") as fewer:
                csv.writer(fewer).writerows([header, *rows])
            smaller.append(job.task.read(file, table.options, strict=False))
    for unit in (unit for each in smaller for unit in job.units(each)):
        if unit.id not in kept:
            raise RefusedError("`without` keeps a user that it was told to forget")
        for name, values in kept[unit.id].items():
            if not np.array_equal(values, unit.rows[name], equal_nan=values.dtype.kind in "fmM"):
                raise RefusedError(
                    f"a user's {name!r} changes when other users are removed; in `read` and `units`, fit no "
                    "scaler or vocabulary to the table, but declare it or learn it from a `Statistic`"
                )


def _check_stage(job: Job, step: Step, state: State, units: Units) -> Iterator[str]:
    def population() -> Any:
        return job.population(units, secret=_SECRET, on_fault=faults.stop)

    first, again = (
        population().clipped_sum(step, state, step.stage.query(job.context, state)) for _ in range(2)
    )
    if not first.any():
        raise RefusedError("no synthetic user contributes, so nothing was tried; see `write_demo_data`")
    if not np.array_equal(first, again):
        raise RefusedError(
            "the same users give another sum the second time; keep nothing between calls, load frozen "
            "weights from a file, and draw only from `rng` in `encode` and `batch.uniform` in the loss"
        )
    yield "the same users always give the same sum"
    if isinstance(query := step.stage.query(job.context, state), Gradient):
        query = _perturbed(query)
        for batch in population().batches(step, state):
            _check_losses(query, batch)
            _check_gradients(query, batch)
        yield "each user's loss and gradient equal those of plain autograd on that user alone"
    rng = np.random.default_rng(0)
    states = [state, *(crafted_state(job, state, rng) for _ in range(_CRAFTED_STATES))]
    steps = [(replace(step, index=step.index + n, position=n), each) for n, each in enumerate(states)]
    trial = Trial(job=job, steps=steps, secret=_SECRET, cache_bytes=[CACHE_BYTES] * 2, threads=[1, 1])
    effect = trial.effect(units.take(range(len(units))[::-1]), [1, len(units) // 2])
    if effect.coupling or effect.move > 1:
        raise RefusedError(
            "a user's contribution depends on which other users are present; keep nothing from one call of "
            "`encode` or `features` for the next, and let no layer mix the rows of a batch"
        )
    yield "no user affects another, or moves the sum by more than the clip, even under hostile weights"


def _perturbed(query: Gradient) -> Gradient:
    """A layer that starts at zero would hide whatever comes before it."""
    module, generator = copy.deepcopy(query.module), torch.Generator().manual_seed(0)
    for parameter in trainable(module):
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return replace(query, module=module)


def _alone(batch: UnitBatch) -> Iterator[UnitBatch]:
    for row in batch.used:
        tensors = {name: tensor[row, None].clone() for name, tensor in batch.tensors.items()}
        yield UnitBatch(batch.keys[row, None], tensors, np.zeros(1, np.intp), batch.step)


def _differ(ours: Tensor, expected: Tensor) -> bool:
    return bool((ours - expected).norm() > _TOLERANCE * expected.norm() + 1e-6)


@torch.no_grad()
def _check_losses(query: Gradient, batch: UnitBatch) -> None:
    """vmap would make a mean over the batch harmless, but it would train another model than is served."""
    # Every draw is 1, so that nothing is dropped.
    with KeyedDropout(torch.ones):
        together = query.loss(query.module, batch.at(batch.step).to(CPU))
        alone = torch.cat([query.loss(query.module, unit) for unit in _alone(batch)])
    if together.shape != (len(batch),) or _differ(together[batch.used], alone):
        raise RefusedError(
            "a user's loss depends on the rest of the batch; take no mean, sum, softmax or attention over "
            "axis 0 (attention and recurrent layers need batch_first=True), and give one loss for each user"
        )


def _check_gradients(query: Gradient, batch: UnitBatch) -> None:
    alone = {unit.keys[0]: unit for unit in _alone(batch)}
    computed = unit_gradients(query, [batch.at(batch.step)], CPU, faults.stop)
    for gradient, key in (pair for some, _, keys in computed for pair in zip(some, keys, strict=True)):
        unit = alone[key]
        with KeyedDropout(unit.uniform):
            loss = query.loss(query.module, unit).sum()
        pieces = torch.autograd.grad(loss, trainable(query.module), materialize_grads=True)
        if _differ(gradient, torch.cat([piece.flatten() for piece in pieces])):
            raise RefusedError(
                "a user's gradient is not that of plain autograd, as when a tied weight is used outside its "
                "layer; call the layer instead, or leave `hooks` out of the `Gradient`"
            )
