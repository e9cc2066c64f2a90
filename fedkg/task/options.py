"""Command-line options that a task declares. Importing this is quick."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from fedkg.task.installed import usable_classes


@dataclass(frozen=True)
class Option:
    """`Option("known_ahead", ...)` is the flag `--known-ahead`. Tasks that use one name share its flag."""

    name: str
    help: str
    type: Any = str
    """`str`, `int`, `float` or `Path`; or `list`, for names between commas."""
    choices: tuple[str, ...] = ()

    def check(self, value: Any) -> None:
        if value is None:
            return
        if self.choices and value not in self.choices:
            raise ValueError(f"{self.name}: choose from {', '.join(self.choices)}")
        if not isinstance(value, self.type | str):
            raise ValueError(f"{self.name}: expected a {self.type.__name__}")


@cache
def task_options(group: Literal["read_options", "setting_options"]) -> dict[str, Option]:
    """The options that the installed tasks declare, by name. Choices under one name are merged."""
    options: dict[str, Option] = {}
    for name, task in usable_classes().items():
        for option in getattr(task, group, ()):
            known = options.get(option.name, replace(option, help="", choices=()))
            text = f"{known.help} For {name}: {option.help}".strip()
            options[option.name] = replace(known, help=text, choices=(*known.choices, *option.choices))
    return options
