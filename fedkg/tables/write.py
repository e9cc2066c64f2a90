"""The one CSV writer. Its output is safe to open in a spreadsheet, and the reader gets the same text back."""

import csv
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from fedkg.errors import InputError

_NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
# Text that a spreadsheet would run gets an apostrophe in front. So does such text that already has some,
# so that taking one off again is never a guess.
_needs_guard = re.compile(rf"'*(?!{_NUMBER}\Z)[=+\-@\t\r]").match


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _needs_guard(text) else text


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _needs_guard(value) else value
    return None if value != value else value


def _cells(values: Any) -> Iterable[Any]:
    if getattr(values, "dtype", None) == "float32":
        # Widening would print 0.1 as 0.10000000149011612.
        values = values.astype(str).astype(float)
    return map(_cell, values.tolist() if hasattr(values, "tolist") else values)


def write_csv(columns: Mapping[str, Any], file: IO[str] | Path) -> None:
    """Write columns of equal length to an open file or a path. None and NaN become blanks."""
    if isinstance(file, Path):
        try:
            with file.open("w", encoding="utf-8", newline="") as opened:
                return write_csv(columns, opened)
        except OSError as error:
            raise InputError(f"cannot write {file}: {error.strerror}") from None
    # Told to end lines in LF, `csv` would leave a cell with a CR unquoted, and so let it start a new row.
    writer = csv.writer(SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n")))
    writer.writerow(map(_cell, columns))
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    return None
