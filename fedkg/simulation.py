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
from fedkg.engine.task_check import require_sound
from fedkg.errors import InputError
from fedkg.privacy import faults
from fedkg.privacy.accounting import guarantee_of
from fedkg.privacy.clipping import read_total
from fedkg.privacy.guarantee import in_brief
from fedkg.privacy.population import Population
from fedkg.privacy.release import make_release
from fedkg.reports.run import Run
from fedkg.service.names import checked_name
from fedkg.tables.options import ReadOptions
from fedkg.task.base import Experiment
from fedkg.task.baselines import DEFAULT_BASELINES, fit_each
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.earlier import Earlier
from fedkg.task.gain import Gain
from fedkg.task.jackknife import measure_gain
from fedkg.task.model import Fit
from fedkg.task.parallel import parallel_map
from fedkg.task.registry import get_task
from fedkg.task.stage import State, Step
from fedkg.task.trial import Joined
from fedkg_crypto.cohort import Handshake
from fedkg_crypto.identity import IdentityKey
from fedkg_crypto.masks import Masks
from fedkg_crypto.secure_sum import RunningSum

Progress = Callable[[int, int, str], None]
"""Told how many pieces of work are done, of how many, and what is under way."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Simulation(Run):
    """What `simulate` returns. `models`, `tables` and `scores` are keyed by the silo's name."""

    fits: Mapping[str, Fit]

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """Each silo's validation scores: a naive baseline's, the shared model's and its personal model's."""
        return {name: card.scores for name, card in self.cards.items()}

    def report(self, path: str | Path) -> None:
        """Write the run's HTML report.

        Args:
            path: The file to write. It shows figures from the silos' data, so only its owner can read it.
        """
        from fedkg.reports.page import write_report

        write_report(Path(path), self)

    def __repr__(self) -> str:
        return (
            f"<Simulation {self.task}, {self.method}, {len(self.models)} silos, {in_brief(self.guarantee)}>"
        )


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
    gain: bool = False,
    progress: Progress = lambda *_: None,
) -> Simulation:
    """Train one personal model for each silo, in this process.

    Args:
        task: The task's name, such as "poi" or "sales".
        data: A data folder, or a mapping from silos' names to files or pandas or Polars frames.
        out: If given, each model is saved as `out/models/<name>`.
        public: The catalogue of places, as a file or frame. By default it is the data folder's.
        method: "private", or a baseline without privacy: "alone", "pooled", "fedavg" or "published".
        epsilon: The privacy budget of the whole job, at delta 1e-6.
        seed: Fixes the first weights and all sampling, but never the noise.
        settings: The task's settings, such as `{"rounds": 3}`.
        options: How to read the tables.
        gain: Also measure each silo's gain over fitting alone, as `gains`. Only for the method "private".
        progress: Called with the work done, the work in all, and what is under way.
    """
    kind = get_task(task)
    baselines = {} if method == "private" else {**DEFAULT_BASELINES, **kind.baselines()}
    if method not in ("private", *baselines):
        raise InputError(f"unknown method {method!r}; choose from private, {', '.join(baselines)}")
    if method == "private":
        require_sound(kind)
    if not isinstance(data, Mapping):
        public = public_file(kind, Path(data)) if public is None else public
        data = silo_files(Path(data))
    own = kind.beside_public(public, options) if options and public is not None else options
    tables = {checked_name(name): kind.read(source, own) for name, source in data.items()}
    if len(tables) < (2 if method == "private" else 1):
        raise InputError(f"{len(tables)} silo(s) are too few for the method {method}")
    kind.check_simulated(list(tables.values()), settings or {})
    job = plan_job(
        kind, list(tables.values()), public, options, settings=settings or {}, epsilon=epsilon, seed=seed
    )
    if out is not None:
        # Now, so that a folder that cannot be made does not waste the training.
        Path(out).mkdir(parents=True, exist_ok=True)
    gains = {}
    if method == "private":
        fits, snapshot, history = _private(job, tables, progress)
        state = snapshot.state
        gains = _gains(job, tables, snapshot.for_silos.state, fits, progress) if gain else {}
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
    run = Simulation(
        task=task,
        method=method,
        context=job.context,
        state=state,
        history=history,
        guarantee=guarantee,
        tables=tables,
        models=models,
        fits=fits,
        gains=gains,
        silos=list(tables),
    )
    if out is not None and (path := run.answer_path(Path(out))):
        run.answer.to_csv(path)
    return run


def _private(
    job: Job, tables: Mapping[str, Any], progress: Progress
) -> tuple[Mapping[str, Fit], Snapshot, list[StepRecord]]:
    steps = job.spec.steps
    work = len(steps) + len(tables) * sum(job.spec.personalises_after(step) for step in steps)
    history: list[StepRecord] = []
    fits: dict[str, Fit] = {}
    fitted = 0
    for step, snapshot, record in private_steps(job, list(tables.values())):
        history.append(record)
        progress(len(history) + fitted, work, step.stage.name)
        if not job.spec.personalises_after(step):
            continue
        previous = {name: fit.model for name, fit in fits.items()}
        for name, fit in fit_each(job.task, tables, job.context, snapshot.for_silos.state, previous):
            if fit.promotable:
                fits[name] = fit
            fitted += 1
            progress(len(history) + fitted, work, "personal models")
    return fits, snapshot, history


def _gains(
    job: Job, tables: Mapping[str, Any], state: State, fits: Mapping[str, Fit], progress: Progress
) -> dict[str, Gain]:
    def gain_of(name: str) -> Gain | None:
        return measure_gain(job.task, tables[name], Joined(job.context, state, fits[name].model))

    gains = {}
    with parallel_map(len(tables)) as for_each:
        for done, (name, found) in enumerate(zip(tables, for_each(gain_of, tables), strict=True), 1):
            if found:
                gains[name] = found
                progress(done, len(tables), "the gain over fitting alone")
    return gains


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


def private_steps(
    job: Job, tables: Sequence[Any], earlier: Earlier | None = None
) -> Iterator[tuple[Step, Snapshot, StepRecord]]:
    """The shared track, through the very releases that agents make."""
    silos = list(zip(_populations(job, tables), form_cohort(len(tables)), strict=True))
    snapshot = job.start(earlier)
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
