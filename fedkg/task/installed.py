"""The entry points under which installed packages register their tasks."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import Any

from fedkg.errors import InputError

GROUP = "fedkg.tasks"


@cache
def _installed() -> EntryPoints:
    return entry_points(group=GROUP)


def task_names() -> list[str]:
    return sorted(_installed().names)


def entry_point(name: str) -> EntryPoint:
    """The name may come from the network, so it only ever selects among the installed entry points."""
    if name not in _installed().names:
        raise InputError(f"unknown task {name!r}; choose from {', '.join(task_names())}")
    return _installed()[name]


def is_built_in(name: str) -> bool:
    return entry_point(name).module.startswith("fedkg.")


def built_in_names() -> list[str]:
    """These are quick to import. A user's task may load torch, so it is imported only when it is wanted."""
    return list(filter(is_built_in, task_names()))


def task_class(name: str) -> Any:
    entry = entry_point(name)
    try:
        return entry.load()
    except Exception as error:
        raise InputError(
            f"the task {name} cannot be imported from {entry.value}: {type(error).__name__}: {error}"
        ) from error


def usable_classes(names: Iterable[str]) -> dict[str, type]:
    """Those that can be imported, by name. A broken package fails only the commands that name it."""
    classes = {}
    for name in names:
        with suppress(InputError):
            classes[name] = task_class(name)
    return {name: found for name, found in classes.items() if isinstance(found, type)}
