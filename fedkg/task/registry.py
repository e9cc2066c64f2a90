"""Finds the installed tasks by their entry points, and opens a saved model with the task that made it."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fedkg.errors import InputError
from fedkg.storage.checksums import check_checksums
from fedkg.task.base import Task
from fedkg.task.card import read_card
from fedkg.task.installed import GROUP, is_built_in, task_class, usable_classes
from fedkg.task.installed import task_names as task_names
from fedkg.task.model import Model
from fedkg.task.source_digest import source_digest

_digests: dict[str, str | None] = {}

_GUARDS = "fedkg.model_guards"
"""Functions (folder, model) -> model, by which a silo applies its erasures to its own models."""


@cache
def get_task(name: str) -> Task:
    found = task_class(name)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"the entry point {name} in {GROUP} does not name a subclass of fedkg.Task")
    # Now, while the files are those that were imported: a service may outlive an upgrade of the package.
    _digests[name] = None if is_built_in(name) else source_digest(found)
    return found(name)


def pinned_digest(name: str) -> str | None:
    """Of the source that this process runs. A built-in task has none, so that fedkg's releases can mix."""
    return _digests[get_task(name).name]


def usable_tasks(names: Iterable[str] | None = None) -> list[Task]:
    """By default it imports every installed task."""
    classes = usable_classes(task_names() if names is None else names)
    return [get_task(name) for name, found in classes.items() if issubclass(found, Task)]


def load(folder: str | Path, task: str | None = None) -> Any:
    """Open a personal model.

    Args:
        folder: What `Model.save`, `simulate`, `demo` or a silo wrote. A model in a silo's own folder
            leaves out the users or series that the silo has forgotten, now or later.
        task: If given, a model of any other task is refused.
    """
    model = read_model(folder, task)
    for guard in entry_points(group=_GUARDS):
        model = guard.load()(Path(folder), model)
    return model


def read_model(folder: str | Path, task: str | None = None) -> Model:
    """The model as it was saved, whoever has been forgotten since."""
    card = read_card(folder)
    if task not in (None, card.task):
        raise InputError(f"{folder} holds a {card.task} model, not a {task} model")
    check_checksums(Path(folder))
    model: Model = get_task(card.task).load(Path(folder), card)
    return model.with_card(card)
