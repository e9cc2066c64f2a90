"""Flags that several commands take, written once, and the flags that the installed tasks add to them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from types import GenericAlias
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from fedkg.task.options import Option

Command = Callable[..., None]

command_line: list[str] = []
"""If set, only a command that it names gets the tasks' flags, so that the others import no task.

A user's task adds its flags only if it is named here too.
"""


def option_group(
    name: str,
    flags: Mapping[str, Any],
    declared_in: Literal["read_options", "setting_options"],
    read: Callable[[dict[str, Any]], Any],
) -> Callable[[Command], Command]:
    """A decorator that puts `flags`, names with typer's annotations, in place of the keyword `name`.

    The options that tasks declare under `declared_in` are added. The keyword then receives what `read` makes
    of the values that were given.
    """

    def decorate(command: Command) -> Command:
        declared = {}
        if not command_line or command.__name__ in command_line:
            from fedkg.task.options import task_options

            declared = task_options(declared_in, [word.removeprefix("--task=") for word in command_line])
        every = {**{flag: _annotation(option) for flag, option in declared.items()}, **flags}

        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {flag: value for flag in every if (value := arguments.pop(flag)) is not None}
            for flag in (flag for flag in given if flag not in flags and declared[flag].type is list):
                given[flag] = [item.strip() for item in given[flag].split(",") if item.strip()]
            command(**arguments, **{name: read(given)})

        added = [
            inspect.Parameter(flag, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for flag, annotation in every.items()
        ]
        own = inspect.signature(command).parameters.values()
        parameters = [part for each in own for part in (added if each.name == name else [each])]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def flag_annotation(name: str, kind: Any, metavar: str | None, text: str) -> Any:
    return Annotated[kind | None, typer.Option(f"--{name.replace('_', '-')}", metavar=metavar, help=text)]


def _annotation(option: "Option") -> Any:
    metavar = "|".join(option.choices) or {list: "A,B,C", Path: "FILE"}.get(option.type)
    kind = str if option.type is list else option.type
    return flag_annotation(
        option.name, GenericAlias(list, kind) if option.repeated else kind, metavar, option.help
    )
