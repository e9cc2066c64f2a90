"""Command-line options that a task declares. Importing this is quick."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from fedkg.task.installed import built_in_names, task_names, usable_classes


@dataclass(frozen=True)
class Option:
    """`Option("known_ahead", ...)` is the flag `--known-ahead`. Tasks that use one name share its flag."""

    name: str
    help: str
    type: Any = str
    """`str`, `int`, `float` or `Path`; `bool`, for a switch; or `list`, for names between commas."""
    choices: tuple[str, ...] = ()
    repeated: bool = False
    """Whether the flag may be given several times, which makes its value a list."""

    def check(self, value: Any) -> None:
        if value is None:
            return
        if self.choices and value not in self.choices:
            raise ValueError(f"{self.name}: choose from {', '.join(self.choices)}")
        values = value if self.repeated and isinstance(value, list | tuple) else [value]
        if not all(isinstance(each, bool if self.type is bool else self.type | str) for each in values):
            raise ValueError(f"{self.name}: expected a {self.type.__name__}")


def task_options(
    group: Literal["read_options", "setting_options"], named: Collection[str] = ()
) -> dict[str, Option]:
    """The options of the built-in tasks and of the `named` ones. Choices under one name are merged."""
    options: dict[str, Option] = {}
    wanted = {*built_in_names(), *named}
    for name, task in usable_classes(filter(wanted.__contains__, task_names())).items():
        for option in getattr(task, group, ()):
            known = options.get(option.name, replace(option, help="", choices=()))
            text = f"{known.help} For {name}: {option.help}".strip()
            options[option.name] = replace(known, help=text, choices=(*known.choices, *option.choices))
    return options


def check_read_option(name: str, value: Any) -> None:
    """Users' tasks are imported only for an option, or a choice, that no built-in task has."""
    option = task_options("read_options").get(name)
    if not option or (option.choices and value not in (None, *option.choices)):
        option = task_options("read_options", task_names()).get(name)
    if not option:
        raise ValueError(f"{name}: no such option")
    option.check(value)
