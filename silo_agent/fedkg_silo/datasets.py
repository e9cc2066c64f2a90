"""Registering a silo's data, and reading it afterwards with the column types and formats fixed then."""

import threading
from typing import Any

from fedkg.errors import InputError
from fedkg.service.names import checked_name
from fedkg.tables.location import Location, located
from fedkg.tables.options import ReadOptions
from fedkg.task.base import Task
from fedkg.task.installed import is_built_in, task_names
from fedkg.task.registry import get_task, usable_tasks
from fedkg_silo.home import Home
from fedkg_silo.registry import Dataset, Decisions

_reading: dict[str, threading.Lock] = {}


def _recognising(built_in: bool) -> list[Task]:
    """The tasks that can tell their own tables from others'."""
    tasks = usable_tasks(name for name in task_names() if is_built_in(name) == built_in)
    return [task for task in tasks if not task.reads_any_table]


def examine(path: Location, options: ReadOptions, *, task: str | None, name: str | None) -> Dataset:
    """Read the file strictly. Without `task`, it must be one that exactly one task can read."""
    tables, location = {}, located(path)
    faults: dict[str, str] = {}
    # Users' tasks may be slow to import, so they are tried only if no built-in one reads the file.
    for candidates in [[get_task(task)]] if task else map(_recognising, (True, False)):
        for candidate in candidates:
            try:
                tables[candidate.name] = candidate.read(path, options)
            except InputError as error:
                faults.setdefault(str(error), candidate.name)
        if tables:
            break
    if not tables:
        reasons = [f"as {t}: {fault}" if len(faults) > 1 else fault for fault, t in faults.items()]
        if not task and (others := [each.name for each in usable_tasks() if each.reads_any_table]):
            reasons.append(f"for another kind of table, add --task {' or '.join(others)}")
        raise InputError("; ".join(reasons))
    if len(tables) > 1:
        raise InputError(f"{path} could be for {' or '.join(tables)}; choose with --task")
    [(task, table)] = tables.items()
    if reason := get_task(task).unfit_for_jobs(table):
        raise InputError(f"{path} cannot be registered: {reason}")
    return Dataset(checked_name(name or task), task, location, table.options.model_dump(mode="json"))


def check_registrable(decisions: Decisions, new: Dataset) -> None:
    for old in (decisions.removed | decisions.datasets).values():
        if old.name == new.name and old.task != new.task:
            raise InputError(f"the data set {old.name} is for {old.task}; choose another name with --dataset")


def register(home: Home, dataset: Dataset) -> None:
    with home.database.transaction():
        check_registrable(home.registry.now(), dataset)
        home.journal.append(
            "register",
            dataset=dataset.name,
            task=dataset.task,
            path=str(dataset.path),
            options=dataset.options,
            cards_corrected=True,
        )


def read(home: Home, dataset: Dataset, *, strict: bool) -> Any:
    """For a job, never `strict`: one unit's bad row must not decide whether the silo answers."""
    return without_forgotten(home, dataset, read_whole(dataset, strict=strict))


def read_whole(dataset: Dataset, *, strict: bool) -> Any:
    """Reading takes several times the table's memory, so a job and the personal track take turns."""
    with _reading.setdefault(str(dataset.path), threading.Lock()):
        return get_task(dataset.task).read(dataset.path, ReadOptions.parse(dataset.options), strict=strict)


def without_forgotten(home: Home, dataset: Dataset, table: Any) -> Any:
    if not (forgotten := home.forgotten.hashes(dataset)):
        return table
    return get_task(dataset.task).without(table, lambda unit: home.unit_hash(unit) in forgotten)
