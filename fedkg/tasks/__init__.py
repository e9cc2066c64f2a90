"""Finds tasks by the names of their folders, and loads each module only when it is needed."""

import importlib
import pkgutil
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from fedkg.errors import InputError
from fedkg.tasks import interface

Module = TypeVar("Module")


def task_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]


class _Lazy(Generic[Module]):
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, task: "Task", owner: Any = None) -> Module:
        return cast(Module, importlib.import_module(f"{__name__}.{task.name}.{self.name}"))


@dataclass(frozen=True)
class Task:
    name: str

    spec = _Lazy[interface.SpecModule]()
    data = _Lazy[interface.DataModule]()
    shared = _Lazy[interface.SharedModule]()
    personal = _Lazy[interface.PersonalModule]()
    baselines = _Lazy[interface.BaselinesModule]()
    example = _Lazy[interface.ExampleModule]()
    report = _Lazy[interface.ReportModule]()
    serving = _Lazy[interface.ServingModule]()
    split = _Lazy[interface.SplitModule]()

    def __post_init__(self) -> None:
        # The name may come from the network, and is about to become an import.
        if self.name not in task_names():
            raise InputError(f"unknown task {self.name!r}; choose from {', '.join(task_names())}")
