"""The root command. Every command imports what it needs when it runs, so that `--help` stays quick."""

import atexit
import gc
import importlib
import io
import os
import resource
import sys
from typing import Annotated

import typer

from fedkg_cli import option_groups
from fedkg_cli.failure import explained

# Each command or group: its module in this package, and its name there.
_COMMANDS = {
    "demo": ("demo", "demo"),
    "simulate": ("simulate", "simulate"),
    "audit": ("audit", "audit"),
    "split": ("split", "split"),
    "recommend": ("recommend", "recommend"),
    "forecast": ("forecast", "forecast"),
    "backtest": ("forecast", "backtest"),
    "predict": ("predict", "predict"),
    "serve": ("serve", "serve"),
    "synthesize": ("synthesize", "synthesize"),
    "data": ("data", "app"),
    "task": ("task", "app"),
    "coordinator": ("coordinator", "app"),
    "admin": ("admin", "app"),
    "silo": ("silo", "app"),
}


def make_app(wanted: str = "") -> typer.Typer:
    """With only the `wanted` command if there is such a one, since typer builds all that it is given."""
    app = typer.Typer(
        help="Train together without pooling data. Start with `fedkg demo`.",
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module, attribute = _COMMANDS[name]
        command = getattr(importlib.import_module(f"fedkg_cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command()(command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fedkg {version('fedkg')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # A core dump would leave users' rows and the keys on disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    # pydantic would read every installed package's metadata in search of plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    wanted = "".join(sys.argv[1:2])
    # At exit Python searches every imported object for garbage. Only these two need that: it closes
    # their databases.
    if wanted not in ("silo", "coordinator"):
        atexit.register(gc.freeze)
    option_groups.command_line = sys.argv[1:]
    with explained():
        make_app(wanted)(prog_name="fedkg")
