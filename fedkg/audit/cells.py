"""Adds one unit with hostile cells to a file, and sees whether any other unit's rows are read differently.

It uses the task's synthetic example, so that no copy of a silo's data is written.
"""

import csv
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedkg.engine.planning import plan_job
from fedkg.errors import InputError
from fedkg.task.base import Task
from fedkg.task.data_folder import public_file, silo_files

_ROWS, _ROWS_PER_UNIT = 300, 60
_INTRUDER = "intruder"
# (in the unit's first row, in its last): a new type, decimal mark or date order, and stray quotation marks.
_CELLS = (("maybe", "perhaps"), ('"1,5"', '"2,5"'), ("13/01/2025", "01/13/2025"), ('"open', 'close"'))


def hostile_cells_spread(task: Task) -> bool:
    """Whether the unit changed another's rows, at a job or through what registration settled."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings, file = task.write_demo_data(folder), folder / "silo.csv"
        example, public = next(iter(silo_files(folder).values())), public_file(task, folder)
        whole = task.read(example)
        ids = set(task.units(whole, plan_job(task, [whole] * 3, public, settings=settings).context).ids)
        with example.open(newline="", encoding="utf-8") as source:
            header, *rows = csv.reader(source)
        rows = _with_words_for_flags(_excerpt(rows, ids))

        def read(lines: list[list[str]], **options: Any) -> Any:
            file.write_text("".join(",".join(line) + "\n" for line in [header, *lines]), encoding="utf-8")
            return task.read(file, **options)

        def differ(table: Any) -> bool:
            # The coordinator declares the columns' types, and may follow either file.
            jobs = (plan_job(task, [each] * 3, public, settings=settings) for each in (clean, table))
            return any(_rows(task, clean, job.context) != _rows(task, table, job.context) for job in jobs)

        clean = read(rows)
        logging.disable(logging.WARNING)  # Each read would warn of the rows that it set aside.
        try:
            for first, last in _hostile_rows(rows, ids):
                if differ(read([first, *rows, last], options=clean.options, strict=False)):
                    return True
                with suppress(InputError):
                    if differ(read([first, *rows, last])):
                        return True
        finally:
            logging.disable(logging.NOTSET)
    return False


def _excerpt(rows: list[list[str]], ids: set[str]) -> list[list[str]]:
    """Runs of rows from several units. Runs keep the spacing of dates, which the reader checks."""
    by_unit = defaultdict(list)
    for number, row in enumerate(rows):
        by_unit[next((cell for cell in row if cell in ids), number)].append(row)
    return [row for own in by_unit.values() for row in own[-_ROWS_PER_UNIT:]][:_ROWS]


def _with_words_for_flags(rows: list[list[str]]) -> list[list[str]]:
    """Columns of 0 and 1 become no and yes, which read differently as numbers and as labels."""
    words = {"0": "no", "1": "yes"}
    columns = (
        [words[c] for c in cells] if set(cells) == set(words) else cells for cells in zip(*rows, strict=True)
    )
    return [list(row) for row in zip(*columns, strict=True)]


def _hostile_rows(rows: list[list[str]], ids: set[str]) -> Iterator[tuple[list[str], list[str]]]:
    own = [[_INTRUDER if cell in ids else cell for cell in row] for row in (rows[0], rows[1])]
    for column in (column for column, cell in enumerate(own[0]) if cell != _INTRUDER):
        for cells in _CELLS:
            first, last = (
                [*row[:column], cell, *row[column + 1 :]] for row, cell in zip(own, cells, strict=True)
            )
            yield first, last


def _rows(task: Task, table: Any, context: Any) -> dict[str, str]:
    """As text, in which NaN equals itself."""
    units = (unit for unit in task.units(table, context) if unit.id != _INTRUDER)
    return {unit.id: repr({name: column.tolist() for name, column in unit.rows.items()}) for unit in units}
