"""Finds the installed tasks by their entry points, and opens a saved model with the task that made it."""

from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fedkg.errors import InputError
from fedkg.storage.checksums import check_checksums
from fedkg.task.base import Task
from fedkg.task.card import read_card
from fedkg.task.installed import GROUP, task_class, usable_classes
from fedkg.task.installed import task_names as task_names
from fedkg.task.model import Model

_GUARDS = "fedkg.model_guards"
"""Functions (folder, model) -> model, by which a silo applies its erasures to its own models."""


@cache
def get_task(name: str) -> Task:
    found = task_class(name)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"the entry point {name} in {GROUP} does not name a subclass of fedkg.Task")
    return found(name)


def usable_tasks() -> list[Task]:
    return [get_task(name) for name, found in usable_classes().items() if issubclass(found, Task)]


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
