"""Flags that several commands take, written once."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

Command = Callable[..., None]


def option_group(
    name: str, flags: Mapping[str, Any], read: Callable[[dict[str, Any]], Any]
) -> Callable[[Command], Command]:
    """A decorator that puts `flags`, names with typer's annotations, in place of the keyword `name`.

    That keyword then receives what `read` makes of their values, which are None where not given.
    """
    added = [
        inspect.Parameter(flag, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for flag, annotation in flags.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            value = read({flag: arguments.pop(flag) for flag in flags})
            command(**arguments, **{name: value})

        own = inspect.signature(command).parameters.values()
        parameters = [part for each in own for part in (added if each.name == name else [each])]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate
