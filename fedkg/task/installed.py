"""The entry points under which installed packages register their tasks."""

from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from fedkg.errors import InputError

GROUP = "fedkg.tasks"


@cache
def _installed() -> EntryPoints:
    return entry_points(group=GROUP)


def task_names() -> list[str]:
    return sorted(_installed().names)


def task_class(name: str) -> Any:
    """The name may come from the network, so it only ever selects among the installed entry points."""
    if name not in _installed().names:
        raise InputError(f"unknown task {name!r}; choose from {', '.join(task_names())}")
    entry = _installed()[name]
    try:
        return entry.load()
    except Exception as error:
        raise InputError(
            f"the task {name} cannot be imported from {entry.value}: {type(error).__name__}: {error}"
        ) from error


@cache
def usable_classes() -> dict[str, type]:
    """Those that can be imported, by name. A broken package fails only the commands that name it."""
    classes = {}
    for name in task_names():
        with suppress(InputError):
            classes[name] = task_class(name)
    return {name: found for name, found in classes.items() if isinstance(found, type)}
