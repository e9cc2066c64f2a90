"""A whole federation in one process. It opens no socket. Nothing else trains without privacy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedkg.engine.device_check import checked_device
from fedkg.engine.history import StepRecord
from fedkg.engine.job import Job, Summed, advance
from fedkg.engine.planning import plan_job
from fedkg.engine.snapshot import Snapshot
from fedkg.errors import InputError
from fedkg.privacy import faults
from fedkg.privacy.accounting import guarantee_of
from fedkg.privacy.clipping import read_total
from fedkg.privacy.population import Population
from fedkg.privacy.release import make_release
from fedkg.reports.run import Run
from fedkg.service.names import checked_name
from fedkg.tables.options import ReadOptions
from fedkg.task.base import Experiment
from fedkg.task.baselines import DEFAULT_BASELINES
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.model import Fit
from fedkg.task.registry import get_task
from fedkg.task.stage import State, Step
from fedkg_crypto.cohort import Handshake
from fedkg_crypto.identity import IdentityKey
from fedkg_crypto.masks import Masks
from fedkg_crypto.secure_sum import RunningSum

Progress = Callable[[int, int, str], None]
"""Told how many pieces of work are done, of how many, and what is under way."""


@dataclass(frozen=True, kw_only=True)
class Simulation(Run):
    fits: Mapping[str, Fit]


def simulate(
    task: str,
    data: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    public: Any = None,
    method: str = "private",
    epsilon: float = 4.0,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    options: ReadOptions | None = None,
    progress: Progress = lambda *_: None,
) -> Simulation:
    """Train one personal model per silo, and save each as `out/models/<name>`.

    `data` is a data folder, or maps silos' names to files or frames; `public` is then the catalogue.
    """
    kind = get_task(task)
    baselines = {} if method == "private" else {**DEFAULT_BASELINES, **kind.baselines()}
    if method not in ("private", *baselines):
        raise InputError(f"unknown method {method!r}; choose from private, {', '.join(baselines)}")
    if not isinstance(data, Mapping):
        public = public_file(kind, Path(data)) if public is None else public
        data = silo_files(Path(data))
    tables = {checked_name(name): kind.read(source, options) for name, source in data.items()}
    if len(tables) < (2 if method == "private" else 1):
        raise InputError(f"{len(tables)} silo(s) are too few for the method {method}")
    job = plan_job(
        kind, list(tables.values()), public, options, settings=settings or {}, epsilon=epsilon, seed=seed
    )
    if out is not None:
        # Now, so that a folder that cannot be made does not waste the training.
        Path(out).mkdir(parents=True, exist_ok=True)
    if method == "private":
        fits, state, history = _private(job, tables, progress)
        guarantee = guarantee_of(job.spec, job.spec.cost_of(job.spec.steps))
    else:
        progress(0, 1, method)
        train_shared = partial(train_without_privacy, job, list(tables.values()))
        fits = baselines[method](Experiment(kind, job.context, tables, train_shared))
        state, history, guarantee = None, [], None
    models = {name: fit.carded(task=task, method=method, guarantee=guarantee) for name, fit in fits.items()}
    if out is not None:
        for name, model in models.items():
            model.save(Path(out, "models", name))
    return Simulation(
        task=task,
        method=method,
        context=job.context,
        state=state,
        history=history,
        guarantee=guarantee,
        tables=tables,
        models=models,
        fits=fits,
    )


def _private(
    job: Job, tables: Mapping[str, Any], progress: Progress
) -> tuple[Mapping[str, Fit], State | None, list[StepRecord]]:
    steps = job.spec.steps
    work = len(steps) + len(tables) * sum(job.spec.personalises_after(step) for step in steps)
    history: list[StepRecord] = []
    fits: dict[str, Fit] = {}
    fitted = 0
    for step, snapshot, record in private_steps(job, list(tables.values())):
        history.append(record)
        progress(len(history) + fitted, work, step.stage.name)
        for name, table in tables.items() if job.spec.personalises_after(step) else ():
            previous = fits[name].model if name in fits else None
            fit = job.task.fit(table, job.context, snapshot.for_silos.state, previous)
            if fit.promotable:
                fits[name] = fit
            fitted += 1
            progress(len(history) + fitted, work, "personal models")
    return fits, snapshot.state, history


def _populations(job: Job, tables: Sequence[Any]) -> list[Population]:
    """Only here do the units' draws come from the seed, so that a run can be repeated."""
    options = {"device": checked_device(job.task), "on_fault": faults.stop}
    return [
        job.population(job.units(table), secret=job.context.seed.to_bytes(8), **options) for table in tables
    ]


def form_cohort(size: int, job: bytes = b"") -> list[Masks]:
    keys = [IdentityKey.generate() for _ in range(size)]
    handshakes = [Handshake(key, job, [key.identity for key in keys]) for key in keys]
    return [handshake.complete([other.offer for other in handshakes]) for handshake in handshakes]


def private_steps(job: Job, tables: Sequence[Any]) -> Iterator[tuple[Step, Snapshot, StepRecord]]:
    """The shared track, through the very releases that agents make."""
    silos = list(zip(_populations(job, tables), form_cohort(len(tables)), strict=True))
    snapshot = job.start()
    for step in job.spec.steps:
        request = job.request(step, snapshot, len(silos))
        words = RunningSum(request.params.size, bits=request.params.bits)
        for population, masks in silos:
            words.add(make_release(request, population, masks))
        snapshot, record = advance(job, step, snapshot, Summed(request, words))
        yield step, snapshot, record


def train_without_privacy(job: Job, tables: Sequence[Any]) -> State:
    populations = _populations(job, tables)
    state = job.task.initial_state(job.context, None)
    for step in job.spec.steps:
        query = step.stage.query(job.context, state)
        summed = np.sum(
            [each.clipped_sum(step, state, query, clipping=False) for each in populations], axis=0
        )
        state = step.stage.apply_update(
            job.context, step, state, read_total(query, summed, step.stage.clip, deviation=0.0)
        )
    return state
