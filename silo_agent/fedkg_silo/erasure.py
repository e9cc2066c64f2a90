"""Erasure, in two parts: `forget` lists units, which suppresses them, and a later refit replaces the models.

The audit log says which erasures a refit has covered, so any process can take up what a killed one left.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from fedkg.errors import InputError
from fedkg.storage.files import has_readers, read_locked
from fedkg.task.registry import get_task
from fedkg_silo import datasets
from fedkg_silo.home import Home


def forget(home: Home, name: str | None, units: Sequence[str], *, absent: bool = False) -> bool:
    """Leave these units out of every answer, fit and job from now on. False if all were forgotten already."""
    dataset = home.registry.now().dataset(name)
    new = {unit for unit in units if not home.forgotten.contains(dataset, unit)}
    if new and not absent:
        try:
            table = datasets.read(home, dataset, strict=False)
        except InputError as error:
            raise InputError(f"{error}; to forget ids without looking them up, add --absent") from None
        if unknown := new.difference(get_task(dataset.task).unit_spans(table).ids):
            raise InputError(
                f"{dataset.path} has no id {min(unknown)!r}; if its rows are already deleted, add --absent"
            )
    return bool(home.forgotten.add(dataset, new))


def _lock(home: Home, dataset: str | None) -> Path:
    return (home.dataset_folder(dataset) if dataset else home.folder) / "refits.lock"


def taking_up_refits(home: Home, dataset: str | None = None) -> AbstractContextManager[None]:
    """Held by a service that refits after erasures: the agent for all data sets, a server for its own."""
    return read_locked(_lock(home, dataset))


def agent_refits(home: Home) -> bool:
    return has_readers(_lock(home, None))


def a_service_refits(home: Home, dataset: str) -> bool:
    return agent_refits(home) or has_readers(_lock(home, dataset))
