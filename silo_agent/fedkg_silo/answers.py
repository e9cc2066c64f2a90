"""Finished statistics jobs. They are kept apart from a data set's models, and hold only what was released.

The silo's own figures are worked out when the operator asks, so nothing stored knows a forgotten unit.
"""

import shutil
from pathlib import Path

from fedkg.errors import InputError
from fedkg.privacy.accounting import guarantee_of
from fedkg.reports.run import Run
from fedkg_silo import datasets
from fedkg_silo.home import Home
from fedkg_silo.shared_model import SharedModel, spec_in

_KEPT = 100


def folder_for(home: Home, dataset: str, job: bytes) -> Path:
    return home.answers_folder(dataset) / job.hex()


def _folders(home: Home, dataset: str) -> list[Path]:
    """Oldest first, by the ledger's receipts."""
    folders = (folder_for(home, dataset, job) for job in home.ledger.receipts(dataset))
    return [folder for folder in folders if folder.exists()]


def stored(home: Home) -> dict[int, Path]:
    """By job number."""
    folders = (folder for dataset in home.registry.now().datasets for folder in _folders(home, dataset))
    return {spec_in(folder).number: folder for folder in folders}


def store(home: Home, shared: SharedModel) -> None:
    dataset = shared.job.spec.dataset
    shared.write(folder_for(home, dataset, shared.job_hash))
    for folder in _folders(home, dataset)[:-_KEPT]:
        shutil.rmtree(folder)


def with_own_figures(home: Home, number: int | None, silo: str) -> Run:
    """The answer of that job, or the latest, beside the figures of the silo's data as it is now."""
    if not (answers := stored(home)):
        raise InputError("no statistics job has finished in this silo yet")
    if (number := number or max(answers)) not in answers:
        raise InputError(f"job {number} left no answer here; choose from {', '.join(map(str, answers))}")
    shared = SharedModel.read(answers[number])
    job, dataset = shared.job, home.registry.now().dataset(shared.job.spec.dataset)
    table = job.rows_read(job.adopt(dataset.task, datasets.read(home, dataset, strict=False)))
    guarantee = guarantee_of(job.spec, job.spec.cost_of(job.spec.steps), home.policy.delta)
    fit = job.task.fit(table, job.context, shared.state, None)
    return Run(
        task=job.task.name,
        method="private",
        context=job.context,
        state=shared.state,
        guarantee=guarantee,
        number=number,
        tables={silo: table},
        models={silo: fit.carded(task=job.task.name, method="private", guarantee=guarantee)},
    )
