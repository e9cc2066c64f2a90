"""Text files, row by row. A malformed row is reported on its own, and never takes its neighbours with it."""

import codecs
import csv
import gzip
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.limits import MAX_FILE_BYTES, MAX_LINE_CHARACTERS
from fedkg.tables.tally import Tally

SEPARATORS = ",;\t|"
UNDECODABLE = "is not valid text in this encoding; name the right one, as in --encoding cp1252 or utf-16"
TOO_LONG = f"is longer than {MAX_LINE_CHARACTERS:,} characters"
BAD_QUOTES = "has a quotation mark that is not closed at the end of its cell"

Record = tuple[int, list[str] | str]
"""A line number, and the row's cells or what is wrong with it."""

# No valid text holds a lone surrogate, so one can mark the rows with undecodable bytes.
codecs.register_error("fedkg-mark", lambda error: ("\udcff", error.end))
_surrogate = re.compile("[\ud800-\udfff]").search


@dataclass(frozen=True)
class TextFile:
    path: Path
    gzipped: bool
    encoding: str

    def open(self) -> IO[str]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        opener = gzip.open if self.gzipped else open
        return opener(self.path, "rt", encoding=encoding, errors="fedkg-mark", newline="")

    def blocks(self) -> Iterator[bytes]:
        with gzip.open(self.path) if self.gzipped else self.path.open("rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")

    def has_quotes(self) -> bool:
        return any(b'"' in block for block in self.blocks())

    def check_size(self, max_rows: int) -> None:
        """Refuse an oversized file by counting its line ends, which is far quicker than parsing it."""
        size = self.path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise InputError(f"larger than {MAX_FILE_BYTES // 10**9} GB")
        # A row has at least three cells, and so takes six bytes.
        if not self.gzipped and size < 6 * max_rows:
            return
        lines = size = 0
        for block in self.blocks():
            ends = int(np.count_nonzero(np.frombuffer(block, "u1") == ord("\n"))) or block.count(b"\r")
            lines, size = lines + ends, size + len(block)
            if lines > max_rows + 1:
                raise InputError(f"more than {max_rows:,} rows")
            if size > MAX_FILE_BYTES:
                raise InputError(f"larger than {MAX_FILE_BYTES // 10**9} GB when unpacked")
            if not ends and len(block) > 4 * MAX_LINE_CHARACTERS:
                raise InputError(f"line {lines + 1:,} {TOO_LONG}")


class _Lines:
    """A file's lines, for `csv.reader`. Those that a quoted cell ran on into can be put back."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.waiting: deque[str] = deque()
        self.taken: list[str] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not (line := self.take()):
            raise StopIteration
        self.taken.append(line)
        if len(line) > MAX_LINE_CHARACTERS:
            raise csv.Error
        return line

    def take(self) -> str:
        return self.waiting.popleft() if self.waiting else self._file.readline(MAX_LINE_CHARACTERS + 1)

    def finish(self, line: str) -> None:
        """Skip the rest of a line that was cut off."""
        while line and line[-1] not in "\r\n":
            line = self.take()


def records(file: IO[str], separator: str, width: int | None = None) -> Iterator[Record]:
    lines = _Lines(file)
    parser = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    number = 1
    while line := lines.take():
        if len(line) > MAX_LINE_CHARACTERS:
            yield number, TOO_LONG
            lines.finish(line)
            number += 1
            continue
        cells: list[str] | str
        if '"' in line:
            cells, line, used = _quoted(parser, lines, line, width)
        else:
            cells, used = line.rstrip("\r\n").split(separator), 1
        yield number, cells if line.isascii() or not _surrogate(line) else UNDECODABLE
        number += used


def _quoted(
    parser: Iterator[list[str]], lines: _Lines, first: str, width: int | None
) -> tuple[list[str] | str, str, int]:
    """A row that has quotes: its cells, its text, and how many lines it took."""
    lines.waiting.appendleft(first)
    lines.taken.clear()
    try:
        cells = next(parser)
        if len(lines.taken) == 1 or width is None or _fits(cells, width):
            return cells, "".join(lines.taken), len(lines.taken)
    except csv.Error:
        pass
    lines.waiting.extendleft(reversed(lines.taken[1:]))
    return BAD_QUOTES, first, 1


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip())


def write_tidy(rows: Iterable[Record], width: int, target: Path, tally: Tally, *, strict: bool) -> None:
    """Write the well-formed rows as plain CSV in UTF-8, under a header that is only there to be skipped."""
    with target.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join("-" * width) + "\n")
        for number, cells in rows:
            if isinstance(cells, str):
                fault = cells
            elif not _fits(cells, width):
                if not "".join(cells).strip():
                    continue
                fault = f"has {len(cells)} cells where the header has {width}"
            elif len(line := ",".join(cells[:width])) > MAX_LINE_CHARACTERS:
                fault = TOO_LONG
            else:
                if line.count(",") >= width or '"' in line or "\n" in line or "\r" in line:
                    line = ",".join('"' + cell.replace('"', '""') + '"' for cell in cells[:width])
                file.write(line + "\n")
                continue
            if strict:
                raise InputError(f"line {number:,} {fault}")
            tally.rows += 1
            tally.set_aside["malformed row"] += 1
