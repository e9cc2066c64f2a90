"""Options that describe a job, shared by `demo`, `simulate` and the admin's commands."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from fedkg.errors import InputError

TaskName = Annotated[str, typer.Argument(metavar="TASK", help="poi or sales.")]
Epsilon = Annotated[float, typer.Option(help="The privacy budget of the whole job, at delta 1e-6.")]
Seed = Annotated[int, typer.Option(help="Fixes first weights and sampling; never noise or keys.")]
Rounds = Annotated[int | None, typer.Option(help="Rounds of training. Default: the task's.")]
Horizon = Annotated[int | None, typer.Option(help="Sales: how many periods ahead to forecast.")]
KnownAhead = Annotated[str | None, typer.Option(metavar="A,B,C", help="Sales: columns known in advance.")]
SettingsFile = Annotated[Path | None, typer.Option("--settings", help="A TOML file of the task's settings.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="One task setting. May be repeated.")
]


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


def task_settings(
    file: Path | None,
    overrides: list[str] | None,
    rounds: int | None,
    horizon: int | None,
    known_ahead: str | None,
) -> dict[str, Any]:
    from fedkg.settings import read_toml

    settings = (read_toml(file) if file else {}) | assignments(overrides, "--set")
    names = None if known_ahead is None else [name.strip() for name in known_ahead.split(",") if name.strip()]
    flags = {"rounds": rounds, "horizon": horizon, "known_ahead": names}
    return settings | {name: value for name, value in flags.items() if value is not None}
