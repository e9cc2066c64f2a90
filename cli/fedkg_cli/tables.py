"""`fedkg data check` and `fedkg split`."""

import importlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkg.errors import InputError
from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions

data = typer.Typer(help="Inspect a table before using it.", no_args_is_help=True)

TaskName = Annotated[str, typer.Argument(metavar="poi|sales", help="What the table holds.")]
TableFile = Annotated[Path, typer.Argument(metavar="FILE", help="CSV, TSV (also gzipped), Parquet or xlsx.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@data.command()
@reads_tables
def check(
    task: TaskName,
    file: TableFile,
    catalog: Annotated[Path | None, typer.Option(help="Also match the check-ins to this catalogue.")] = None,
    as_json: AsJson = False,
    *,
    options: "ReadOptions",
) -> None:
    """Say what was understood in a table, and what was set aside."""
    from fedkg.tasks import Task

    reader = Task(task).data
    table = reader.read(file, options)
    public = reader.open_public(reader.pack_public(catalog, options)) if catalog else None
    facts = reader.describe(table, public)
    print(json.dumps(facts, indent=2) if as_json else "\n".join(_lines(facts)))


def _lines(facts: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for name, value in facts.items():
        label = name if indent else name.replace("_", " ")
        if isinstance(value, dict) and value:
            lines += [f"{indent}{label}:", *_lines(value, indent + "  ")]
        else:
            lines.append(f"{indent}{label}: {_plain(value)}")
    return lines


def _plain(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}"
    if isinstance(value, list) and value:
        return ", ".join(map(_plain, value))
    return "none" if not value else value if value.isprintable() else repr(value)


@reads_tables
def split(
    task: TaskName,
    file: TableFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    silos: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Default: 5, or one for each value of a column.")
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(
            metavar="region|dirichlet|random|column:NAME", help="Default: region for poi, random for sales."
        ),
    ] = None,
    alpha: Annotated[
        float, typer.Option(help="With dirichlet: the smaller, the more the silos differ.")
    ] = 0.5,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: AsJson = False,
    *,
    options: "ReadOptions",
) -> None:
    """Deal one table's users or series into silos, as a data folder for `simulate` and `demo`."""
    from fedkg.tables import split as splitter
    from fedkg.tables.folder import require_vacant
    from fedkg.tasks import Task

    if not 0.001 <= alpha <= 1e6:
        raise InputError("--alpha must be between 0.001 and 1,000,000")
    module = importlib.import_module(f"fedkg.tasks.{Task(task).name}.split")
    require_vacant(out)
    people = module.population(file, options)
    result = splitter.split(people, out, by or module.DEFAULT_BY, silos, alpha, seed)
    for name in people.public:
        typer.echo(
            f"{name} was made from these rows, yet counts as public: use it for research only.", err=True
        )
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    width = max(4, *(len(silo.name) for silo in result.silos))
    print(f"{'silo':{width}} {'units':>10} {'rows':>12}  distance")
    for silo in result.silos:
        print(f"{silo.name:{width}} {silo.units:10,} {silo.rows:12,} {silo.distance:9.2f}")
    print(
        f"Heterogeneity in {result.compared_by}: {result.heterogeneity:.2f} (0 is alike, 1 is disjoint;"
        f" random silos of these sizes give {result.random_heterogeneity:.2f})"
    )
