"""`fedkg data`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkg_cli.display import AsJson, print_json
from fedkg_cli.options import TableFile, TableTask, reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions

app = typer.Typer(help="Inspect a table before using it.", no_args_is_help=True)


@app.command()
@reads_tables
def check(
    task: TableTask,
    file: TableFile,
    catalog: Annotated[str | None, typer.Option(help="Also match the rows to this catalogue.")] = None,
    as_json: AsJson = False,
    *,
    options: "ReadOptions",
) -> None:
    """Say what was understood in a table, and what was set aside."""
    from fedkg.task.registry import get_task

    reader = get_task(task)
    table = reader.read(file, reader.beside_public(catalog, options) if catalog else options)
    public = reader.open_public(reader.pack_public(catalog, options)) if catalog else None
    facts = reader.describe(table, public)
    if as_json:
        print_json(facts)
    else:
        print("\n".join(_lines(facts)))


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
