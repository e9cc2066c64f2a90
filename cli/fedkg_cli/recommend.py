"""`fedkg recommend`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions


@reads_tables
def recommend(
    model: Annotated[Path, typer.Argument(help="A personal next-place model's folder.")],
    history: Annotated[str, typer.Option(help="Check-ins. A request reads only its user's earlier ones.")],
    requests: Annotated[
        str,
        typer.Option(
            help="Who is asking, and for when: user_id and timestamp, and optionally latitude and longitude."
        ),
    ],
    k: Annotated[int, typer.Option("-k", min=1, help="Places for each request.")] = 10,
    reasons: Annotated[bool, typer.Option("--reasons", help="Add a column that says why.")] = False,
    new_only: Annotated[
        bool, typer.Option("--new-only", help="Only places that the user has not visited.")
    ] = False,
    radius_km: Annotated[
        float | None, typer.Option(help="Only places within this distance of the user.")
    ] = None,
    category: Annotated[
        list[str] | None, typer.Option(help="Only places of this category. Repeat it for several.")
    ] = None,
    *,
    options: "ReadOptions",
) -> None:
    """Recommend each user's next places, as CSV."""
    from fedkg.tables.write import write_csv
    from fedkg.task.registry import load

    result = load(model, "poi").recommend(
        history, requests, k, options, new_only=new_only, radius_km=radius_km, categories=category or None
    )
    write_csv(result.columns(reasons), sys.stdout)
    if not result.without_history:  # Otherwise it was a warning.
        print(result.history_note(), file=sys.stderr)
