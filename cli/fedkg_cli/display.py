"""Results go to standard output. Progress and hints go to standard error."""

import json
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkg.reports.section import Section, cell_text, numeric_columns

if TYPE_CHECKING:
    from fedkg.storage.journal import Entry

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
EarlierHeads = Annotated[
    list[str] | None,
    typer.Option("--expect", metavar="HEAD", help="An earlier head that must be on the chain."),
]


def printable(text: str) -> str:
    """Text from a file or a peer must not move the cursor or start a new line."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def next_step(command: str, where: str = "Next") -> None:
    note(f"{where}: {command}")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    cells = [list(columns), *([cell_text(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = numeric_columns([columns, *rows])
    for row in cells:
        padded = (
            c.rjust(w) if right else c.ljust(w) for c, w, right in zip(row, widths, numeric, strict=True)
        )
        print(printable("  ".join(padded).rstrip()))


def print_records(records: Sequence[Mapping[str, Any]], as_json: bool, *, none: str) -> None:
    if as_json:
        print_json(records)
    elif records:
        columns = [name.replace("_", " ") for name in records[0]]
        print_table(columns, [[_plain(cell) for cell in record.values()] for record in records])
    else:
        note(none)


def print_fields(record: Mapping[str, Any], as_json: bool) -> None:
    """One record, a field to a line."""
    if as_json:
        print_json(record)
        return
    width = max(map(len, record))
    for name, value in record.items():
        cell = _plain(", ".join(value) if isinstance(value, list) else value)
        print(printable(f"{name.replace('_', ' '):{width}}  {cell_text(cell)}"))


def _plain(cell: Any) -> str | int | float:
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, Mapping):
        return ", ".join(f"{name} {cell_text(value)}" for name, value in cell.items())
    return cell if isinstance(cell, int | float) else str(cell or "-")


def print_section(section: Section) -> None:
    print(f"\n{printable(section.title)}")
    print_table(section.columns, section.rows)
    for paragraph in *section.lead, *section.paragraphs:
        print(textwrap.fill(printable(paragraph), 100, break_on_hyphens=False))


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int, str], None]]:
    """A live bar on a terminal; elsewhere, a line at each tenth."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=4) as bar:
        task = bar.add_task("", total=None)
        shown = -1

        def update(done: int, total: int, text: str) -> None:
            nonlocal shown
            bar.update(task, completed=done, total=total, description=printable(text))
            if not console.is_terminal and (tenth := 10 * done // max(total, 1)) != shown:
                shown = tenth
                note(printable(f"{done}/{total} {text}"))

        yield update


def moment_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def print_audit(entries: Iterable["Entry"], heads: Sequence[str], as_json: bool) -> None:
    from fedkg.storage.journal import BEGINNING, verified

    last = BEGINNING
    for last in verified(entries, earlier_heads=heads):
        if as_json:
            # Where an entry has a field `number`, it is a job's.
            fields = {"job_number" if name == "number" else name: each for name, each in last.fields.items()}
            print(json.dumps({"number": last.number, "event": last.event, **fields, "chain": last.hash}))
    if not as_json:
        print(last.hash)
    note(f"All {last.number} entries are sound. Keep the head elsewhere, and check it later with --expect.")
