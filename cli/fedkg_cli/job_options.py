"""Options that describe a job, shared by `demo`, `simulate` and the admin's commands."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from fedkg.errors import InputError
from fedkg_cli.option_groups import option_group

TaskName = Annotated[str, typer.Argument(metavar="TASK", help="The name of an installed task.")]
Epsilon = Annotated[float, typer.Option(help="The privacy budget of the whole job, at delta 1e-6.")]
Seed = Annotated[int, typer.Option(help="Fixes first weights and sampling; never noise or keys.")]

_SETTINGS = {
    "rounds": Annotated[int | None, typer.Option(help="Rounds of training. Default: the task's.")],
    "settings_file": Annotated[
        Path | None, typer.Option("--settings", help="A TOML file of the task's settings.")
    ],
    "overrides": Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="One task setting. May be repeated."),
    ],
}


def assignments(texts: list[str] | None, flag: str) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is TOML, or else plain text."""
    values = {}
    for text in texts or []:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise InputError(f"{flag} {text}: write NAME=VALUE")
        try:
            values[name] = tomllib.loads(f"value = {value}")["value"]
        except (ValueError, RecursionError):
            values[name] = value
    return values


def _read(given: dict[str, Any]) -> dict[str, Any]:
    from fedkg.service.settings import read_toml

    file = given.pop("settings_file", None)
    settings = (read_toml(file) if file else {}) | assignments(given.pop("overrides", None), "--set")
    return settings | given


takes_settings = option_group("settings", _SETTINGS, "setting_options", _read)
