"""The root command. Every command imports what it needs when it runs, so that `--help` stays quick."""

import importlib
import sys
from typing import Annotated

import typer

from fedkg.errors import FedkgError, InputError, RefusedError
from fedkg_cli import simulate
from fedkg_crypto.errors import SecurityError

app = typer.Typer(
    help="Train together without pooling data. Start with `fedkg demo`.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(simulate.simulate)
for _module, _name in [
    ("tables", "split"),
    ("recommend", "recommend"),
    ("forecast", "forecast"),
    ("synthesize", "synthesize"),
    ("tables", "data"),
]:
    try:
        _thing = getattr(importlib.import_module(f"fedkg_cli.{_module}"), _name)
    except ModuleNotFoundError:
        continue
    app.add_typer(_thing, name=_name) if _name == "data" else app.command()(_thing)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fedkg {version('fedkg')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="fedkg")
    except FedkgError as error:
        _fail(str(error), error.exit_code)
    except SecurityError as error:
        _fail(str(error), RefusedError.exit_code)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), InputError.exit_code)


def _fail(message: str, code: int) -> None:
    line = "".join(letter if letter.isprintable() else " " for letter in message)
    print(f"error: {line}", file=sys.stderr)
    sys.exit(code)
