"""The one CSV writer. Its output is safe to open in a spreadsheet, and the reader gets the same text back."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from fedkg.errors import InputError

_NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
# Text that a spreadsheet would run gets an apostrophe in front. So does such text that already has some,
# so that taking one off again is never a guess.
_needs_guard = re.compile(rf"'*(?!{_NUMBER}\Z)[=+\-@\t\r]").match
_needs_quotes = re.compile(r'[,"\r\n]').search
_might_change = re.compile(r"""^['=+\-@\t]|[,"\r\n]""").search
_ROWS_AT_ONCE = 10_000


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _needs_guard(text) else text


def _cell(value: Any) -> str:
    if value is None or value != value:
        return ""
    text = f"'{value}" if isinstance(value, str) and _needs_guard(value) else str(value)
    return '"' + text.replace('"', '""') + '"' if _needs_quotes(text) else text


def _cells(values: Any) -> Iterable[str]:
    """`_cell` of each value, with no call into Python for plain texts and numbers."""
    if getattr(values, "dtype", None) == "float32":
        # Widening would print 0.1 as 0.10000000149011612.
        values = values.astype(str).astype(float)
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    kinds = set(map(type, values))
    if kinds == {str}:
        changed = {text: _cell(text) for text in filter(_might_change, set(values))}
    elif kinds <= {int, float}:
        values, changed = list(map(str, values)), {"nan": ""}
    else:
        return map(_cell, values)
    return map(changed.get, values, values)


def write_csv(columns: Mapping[str, Any], file: IO[str] | Path) -> None:
    """Write columns of equal length to an open file or a path. None and NaN become blanks."""
    if isinstance(file, Path):
        try:
            with file.open("w", encoding="utf-8", newline="") as opened:
                return write_csv(columns, opened)
        except OSError as error:
            raise InputError(f"cannot write {file}: {error.strerror}") from None
    rows = zip(*map(_cells, columns.values()), strict=True)
    lines = map(",".join, chain([map(_cell, columns)], rows))
    while some := list(islice(lines, _ROWS_AT_ONCE)):
        # A row of one blank cell must not look like an empty line.
        file.write("\n".join([line or '""' for line in some]) + "\n")
    return None
