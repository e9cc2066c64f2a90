"""The root command. Every command imports what it needs when it runs, so that `--help` stays quick."""

import io
import sys
from typing import Annotated

import typer

from fedkg_cli import admin, audit, coordinator, demo, forecast, recommend, silo, simulate, synthesize, tables
from fedkg_cli.failure import explained

app = typer.Typer(
    help="Train together without pooling data. Start with `fedkg demo`.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    simulate.simulate,
    audit.audit,
    tables.split,
    recommend.recommend,
    forecast.forecast,
    synthesize.synthesize,
):
    app.command()(command)
app.add_typer(tables.data, name="data")
app.add_typer(coordinator.app, name="coordinator")
app.add_typer(admin.app, name="admin")
app.add_typer(silo.app, name="silo")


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with explained():
        app(prog_name="fedkg")
