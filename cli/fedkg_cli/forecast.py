"""`fedkg forecast`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions


@reads_tables
def forecast(
    model: Annotated[Path, typer.Argument(help="A personal sales model's folder.")],
    history: Annotated[str, typer.Option(help="Past sales, with the columns that the model was trained on.")],
    future: Annotated[
        str, typer.Option(help="The rows to forecast: series_id, date and the known-ahead columns.")
    ],
    *,
    options: "ReadOptions",
) -> None:
    """Forecast sales with an 80% interval, as CSV."""
    from fedkg.tables.write import write_csv
    from fedkg.task.registry import load

    result = load(model, "sales").forecast(history, future, options)
    write_csv(result.columns(), sys.stdout)
    if not result.without_history:  # Otherwise it was a warning.
        print(result.history_note(), file=sys.stderr)
