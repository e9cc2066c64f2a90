"""`fedkg synthesize`."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from fedkg_cli.display import note


def synthesize(
    model: Annotated[Path, typer.Argument(help="A personal poi model's folder.")],
    users: Annotated[int, typer.Option(min=1, max=100_000, help="How many synthetic users.")],
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same check-ins.")] = 0,
    start: Annotated[datetime, typer.Option(formats=["%Y-%m-%d"], help="The first date.")] = "2024-01-01",  # type: ignore[assignment]
    end: Annotated[
        datetime | None,
        typer.Option(formats=["%Y-%m-%d"], help="The last date. By default, histories run their course."),
    ] = None,
) -> None:
    """Print synthetic check-ins from the shared generator, as CSV."""
    from fedkg.tables.write import write_csv
    from fedkg.task.card import read_card
    from fedkg.task.registry import load
    from fedkg.tasks.poi.personal import synthesis

    loaded = load(model, "poi")
    synthesis.check_generator(loaded.generator, loaded.catalog, model)
    table = synthesis.synthesize(
        loaded.generator, loaded.catalog, users, seed, start.date(), end.date() if end else None
    )
    guarantee = read_card(model).guarantee
    note(f"The generator was trained with {guarantee or 'no privacy: treat its output like the real data'}.")
    write_csv(table.columns(), sys.stdout)
