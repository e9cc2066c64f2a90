"""Finds the installed tasks by their entry points, and opens a saved model with the task that made it."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any, Literal

from fedkg.errors import InputError
from fedkg.storage.checksums import check_checksums
from fedkg.task.base import Task
from fedkg.task.card import read_card
from fedkg.task.model import Model
from fedkg.task.options import Option

GROUP = "fedkg.tasks"


@cache
def _installed() -> EntryPoints:
    return entry_points(group=GROUP)


def task_names() -> list[str]:
    return sorted(_installed().names)


@cache
def get_task(name: str) -> Task:
    """The name may come from the network, so it only ever selects among the installed entry points."""
    if name not in _installed().names:
        raise InputError(f"unknown task {name!r}; choose from {', '.join(task_names())}")
    entry = _installed()[name]
    try:
        task_class = entry.load()
    except Exception as error:
        raise InputError(
            f"the task {name} cannot be imported from {entry.value}: {type(error).__name__}: {error}"
        ) from error
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise InputError(f"the entry point {name} in {GROUP} does not name a subclass of fedkg.Task")
    return task_class(name)


@cache
def usable_tasks() -> tuple[Task, ...]:
    """The installed tasks that can be imported. A broken package fails only the commands that name it."""
    tasks = []
    for name in task_names():
        with suppress(InputError):
            tasks.append(get_task(name))
    return tuple(tasks)


@cache
def task_options(group: Literal["read_options", "setting_options"]) -> dict[str, Option]:
    """The options that the installed tasks declare, by name. Choices under one name are merged."""
    options: dict[str, Option] = {}
    for task in usable_tasks():
        for option in getattr(task, group):
            known = options.get(option.name, replace(option, help="", choices=()))
            text = f"{known.help} For {task.name}: {option.help}".strip()
            options[option.name] = replace(known, help=text, choices=(*known.choices, *option.choices))
    return options


def load(folder: str | Path, task: str | None = None) -> Any:
    """Open a personal model.

    Args:
        folder: What `Model.save`, `simulate`, `demo` or a silo wrote.
        task: If given, a model of any other task is refused.
    """
    card = read_card(folder)
    if task not in (None, card.task):
        raise InputError(f"{folder} holds a {card.task} model, not a {task} model")
    check_checksums(Path(folder))
    model: Model = get_task(card.task).load(Path(folder), card)
    return model.with_card(card)
