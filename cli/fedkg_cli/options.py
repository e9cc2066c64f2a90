"""The table reader's options, shared by every command that reads a table."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkg.errors import InputError

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions

_OPTIONS: dict[str, tuple[Any, str, str]] = {
    "column": (list[str], "OURS=THEIRS", "Name a column, as in user_id=Member. May be repeated."),
    "text": (list[str], "COLUMN", "Read a further sales column as labels, not numbers. May be repeated."),
    "date_format": (str, "FORMAT", "How dates are written, as in %d/%m/%Y; or unix, unix-ms, excel."),
    "timezone": (str, "ZONE", "Where the check-ins took place, as in Europe/Paris."),
    "encoding": (str, "NAME", "The text's encoding, as in cp1252. Default: UTF-8."),
    "separator": (str, "CHAR", "What stands between cells."),
    "decimal": (str, ".|,", "The decimal mark."),
    "sheet": (str, "NAME", "The sheet of a workbook."),
    "frequency": (str, "daily|weekly|monthly", "How often a sales series has a row."),
    "preset": (str, "foursquare|snap|m5", "A well-known layout."),
    "calendar": (Path, "FILE", "The calendar file, with --preset m5."),
}


def _parameter(name: str, kind: Any, metavar: str, text: str) -> inspect.Parameter:
    flag = f"--{name.replace('_', '-')}"
    option = typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Reading tables")
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def _column_names(pairs: list[str]) -> dict[str, str]:
    names = {}
    for pair in pairs:
        ours, _, theirs = (part.strip() for part in pair.partition("="))
        if not ours or not theirs:
            raise InputError(f"--column {pair}: write our name, then yours, as in --column user_id=Member")
        if ours in names:
            raise InputError(f"--column names {ours} twice")
        names[ours] = theirs
    return names


def as_flags(options: "ReadOptions") -> list[str]:
    """The flags that give these options."""
    given = options.model_dump(include=set(_OPTIONS), exclude_none=True)
    return [
        *(f"--column={ours}={theirs}" for ours, theirs in options.columns.items()),
        *(f"--text={name}" for name in options.kinds),
        *(f"--{name.replace('_', '-')}={value}" for name, value in given.items()),
    ]


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the reader's flags. It receives them as one parameter, `options: "ReadOptions"`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from fedkg.tables.options import ReadOptions

        given = {name: arguments.pop(name, None) for name in _OPTIONS}
        given["columns"] = _column_names(given.pop("column") or [])
        given["kinds"] = dict.fromkeys(given.pop("text") or [], "text")
        if given["separator"] in ("tab", r"\t"):
            given["separator"] = "\t"
        command(**arguments, options=ReadOptions.parse(given, "options"))

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]
    parameters = own + [_parameter(name, *details) for name, details in _OPTIONS.items()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
