"""`fedkg predict`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg.errors import InputError
from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions


@reads_tables
def predict(
    model: Annotated[Path, typer.Argument(help="A personal tabular model's folder.")],
    rows: Annotated[str, typer.Option(help="Rows with the columns that the model was trained on.")],
    *,
    options: "ReadOptions",
) -> None:
    """Predict the target of each row, as CSV."""
    from fedkg.tables.write import write_csv
    from fedkg.task.registry import load
    from fedkg.task.tabular.personal.model import TabularModel

    loaded = load(model)
    if not isinstance(loaded, TabularModel):
        raise InputError(f"{model} holds a {loaded.card.task} model, not a tabular model")
    write_csv(loaded.predict(rows, options).columns(), sys.stdout)
