"""`fedkg forecast` and `fedkg backtest`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg.errors import InputError
from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions

ModelFolder = Annotated[Path, typer.Argument(help="A personal sales model's folder.")]
History = Annotated[str, typer.Option(help="Past sales, with the columns that the model was trained on.")]


def _levels(text: str | None) -> list[float]:
    try:
        return [float(level) for level in text.split(",")] if text else []
    except ValueError:
        raise InputError(f"--quantiles {text}: write numbers between 0 and 1, as in 0.5,0.95") from None


def _scenarios(texts: list[str]) -> dict[str, dict[str, str]]:
    scenarios = {}
    for text in texts:
        name, _, changes = (part.strip() for part in text.partition(":"))
        pairs = [[part.strip() for part in change.split("=", 1)] for change in changes.split(",")]
        if not name or any(len(pair) != 2 for pair in pairs):
            raise InputError(f"--scenario {text}: write a name and its changes, as in cut:price=-10%,promo=1")
        if name in scenarios:
            raise InputError(f"--scenario names {name} twice")
        scenarios[name] = dict(pairs)
    return scenarios


@reads_tables
def forecast(
    model: ModelFolder,
    history: History,
    future: Annotated[
        str | None, typer.Option(help="The rows to forecast: series_id, date and the known-ahead columns.")
    ] = None,
    horizon: Annotated[
        int | None,
        typer.Option(help="In place of --future: the periods after the history. Default: the model's."),
    ] = None,
    quantiles: Annotated[
        str | None, typer.Option(metavar="A,B", help="Further levels, as in 0.5,0.95.")
    ] = None,
    total: Annotated[bool, typer.Option("--total", help="Add up the dates, as over a lead time.")] = False,
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Add up the series by this column, or all of them with 'all'."),
    ] = None,
    scenario: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME:CHANGES", help="Also forecast this, as in cut:price=-10%,promo=1. May be repeated."
        ),
    ] = None,
    *,
    options: "ReadOptions",
) -> None:
    """Forecast sales with an 80% interval, as CSV."""
    from fedkg.tables.write import write_csv
    from fedkg.task.registry import load

    levels, scenarios = _levels(quantiles), _scenarios(scenario or [])
    result = load(model, "sales").forecast(
        history, future, options, horizon=horizon, quantiles=levels, total=total, by=by, scenarios=scenarios
    )
    write_csv(result.columns(), sys.stdout)
    if not result.without_history:  # Otherwise it was a warning.
        print(result.history_note(), file=sys.stderr)


@reads_tables
def backtest(
    model: ModelFolder,
    history: History,
    horizon: Annotated[
        int | None, typer.Option(help="The periods in each forecast. Default: the model's.")
    ] = None,
    origins: Annotated[
        int | None, typer.Option(help="How many forecasts, one after another. Default: up to 3.")
    ] = None,
    *,
    options: "ReadOptions",
) -> None:
    """Score a sales model on a history's last periods, beside naive forecasts, as CSV."""
    from fedkg.tables.write import write_csv
    from fedkg.task.registry import load

    result = load(model, "sales").backtest(history, options, horizon=horizon, origins=origins)
    write_csv(result.columns(), sys.stdout)
    print(f"scored forecasts from {', '.join(result.origins)}", file=sys.stderr)
