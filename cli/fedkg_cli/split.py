"""`fedkg split`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg.errors import InputError
from fedkg_cli.display import AsJson, note, print_json
from fedkg_cli.options import TableFile, TableTask, reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions


@reads_tables
def split(
    task: TableTask,
    file: TableFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    silos: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Default: 5, or one for each value of a column.")
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="region|dirichlet|random|column:NAME", help="Default: the task's."),
    ] = None,
    alpha: Annotated[
        float, typer.Option(help="With dirichlet: the smaller, the more the silos differ.")
    ] = 0.5,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    catalog: Annotated[
        str | None, typer.Option(help="poi: the catalogue of places. Default: one made from the rows.")
    ] = None,
    as_json: AsJson = False,
    *,
    options: "ReadOptions",
) -> None:
    """Partition one table's users or series into silos, as a data folder for `simulate` and `demo`."""
    from fedkg.tables.folder import require_vacant
    from fedkg.task import split as splitter
    from fedkg.task.registry import get_task

    if not 0.001 <= alpha <= 1e6:
        raise InputError("--alpha must be between 0.001 and 1,000,000")
    chosen = get_task(task)
    require_vacant(out)
    table = chosen.splittable_beside(file, catalog, options) if catalog else chosen.splittable(file, options)
    result = splitter.split(table, out, by or chosen.default_split, silos, alpha, seed)
    for name in () if catalog else table.public:
        note(f"{name} was made from these rows, yet counts as public: use it for research only.")
    if as_json:
        print_json(result)
        return
    width = max(4, *(len(silo["name"]) for silo in result["silos"]))
    print(f"{'silo':{width}} {'units':>10} {'rows':>12}  distance")
    for silo in result["silos"]:
        print(f"{silo['name']:{width}} {silo['units']:10,} {silo['rows']:12,} {silo['distance']:9.2f}")
    print(
        f"Heterogeneity in {result['compared_by']}: {result['heterogeneity']:.2f} (0 is alike, 1 is"
        f" disjoint; random silos of these sizes give {result['random_heterogeneity']:.2f})"
    )
