"""Delimited text, in blocks of lines. Arrow splits the cells, once irregular lines have been rewritten.

A line that is a row by itself is always a row. A quoted cell may run on only over lines that could not be
one, so a stray quotation mark spoils its own line and no other.
"""

import codecs
import csv
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedkg.tables.limits import MAX_LINE_CHARACTERS
from fedkg.tables.threads import map_ahead
from fedkg.tables.typed import as_numpy

SEPARATORS = ",;\t|"
BLOCK_CHARACTERS = 1 << 20
_MAX_LINES = 200  # of one row
UNDECODABLE = "is not valid text in this encoding; name the right one, as in --encoding cp1252 or utf-16"
TOO_LONG = f"is longer than {MAX_LINE_CHARACTERS:,} characters"
BAD_QUOTES = "has a quotation mark that is not closed at the end of its cell, or not before the next row"

Record = list[str] | str
"""A row's cells, or what is wrong with it."""

# Undecodable bytes become a lone surrogate, which no valid text holds, and are encoded again as 0xFF.
MARK = "fedkg-mark"
codecs.register_error(MARK, lambda e: ("\udcff" if isinstance(e, UnicodeDecodeError) else b"\xff", e.end))


def read_line(file: IO[str]) -> str:
    """The next line. One that is too long is cut off, but stays too long."""
    line = rest = file.readline(MAX_LINE_CHARACTERS + 2)
    while rest and not rest.endswith("\n"):
        rest = file.readline(MAX_LINE_CHARACTERS)
    return line and line.removesuffix("\n") + "\n"


def parse_record(lines: Sequence[str], separator: str) -> tuple[Record, int]:
    """The record that starts on the first line, and how many lines it takes."""
    parser = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    try:
        cells: Record = next(parser) if '"' in lines[0] else lines[0].removesuffix("\n").split(separator)
    except csv.Error:
        cells = BAD_QUOTES
    used = 1 if cells == BAD_QUOTES else parser.line_num or 1
    text = "".join(lines[:used])
    if len(text) > MAX_LINE_CHARACTERS:
        return TOO_LONG, used
    return UNDECODABLE if re.search("[\ud800-\udfff]", text) else cells, used


def fit(cells: Record, width: int) -> Record:
    """The cells, less blank ones beyond the header's; none for an empty row."""
    if isinstance(cells, str) or not "".join(cells).strip():
        return cells if isinstance(cells, str) else []
    if len(cells) < width or "".join(cells[width:]).strip():
        return f"has {len(cells)} cells where the header has {width}"
    return cells[:width]


def _next_row(lines: list[str], at: int, separator: str, width: int) -> tuple[Record, int]:
    """The row that starts at this line, and how many lines it takes."""
    first, _ = parse_record(lines[at : at + 1], separator)
    if _ends_first_cell(lines[at], separator):
        return BAD_QUOTES, 1
    end = at + 1
    while first == BAD_QUOTES and end < min(len(lines), at + _MAX_LINES):
        line, end = lines[end], end + 1
        # Neither a line with a row's worth of cells, nor one that opens a quoted cell, continues another.
        opens = re.search(f'{re.escape(separator)} *"(""|[^"])*$', line)
        if opens or (line.count(separator) >= width - 1 and not _ends_first_cell(line, separator)):
            break
        if (joined := parse_record(lines[at:end], separator))[0] != BAD_QUOTES:
            return (cells, joined[1]) if isinstance(cells := fit(joined[0], width), list) else (BAD_QUOTES, 1)
    return fit(first, width), 1


def _ends_first_cell(line: str, separator: str) -> bool:
    """Whether the line starts as in `text",`, which is the end of a quoted cell and never a row."""
    return bool(
        re.match(f' *[^ "{re.escape(separator)}][^"{re.escape(separator)}]*"{re.escape(separator)}', line)
    )


def read_blocks(
    file: IO[str], head: list[str], done: int, separator: str, width: int, reject: Callable[[int, str], None]
) -> Iterator[pa.Table]:
    """The rows of `head`, less `done` lines, and then of `file`. `reject` is told of each malformed line."""
    mark = f"\\x{ord(separator):02x}"
    cell = rf'(?:"(?:[^"\xff]|"")*"|[^"\xff{mark}]*)'
    regular, text = f"^{mark.join([cell] * width)}\n$", ""
    plain = map_ahead(
        lambda more: (more, _plain_block(_encoded(more), separator, width)),
        _whole_lines(file, "".join(head[done:])),
    )
    for more, found in plain:
        if found and not text:
            done += found[1]
            yield found[0]
            continue
        data = _encoded(text + more)
        starts = np.append(0, np.flatnonzero(np.frombuffer(data, "u1") == ord("\n")) + 1)
        buffers = [None, pa.py_buffer(starts), pa.py_buffer(data)]
        encoded = pa.Array.from_buffers(pa.large_binary(), len(starts) - 1, buffers)
        matches = as_numpy(pc.match_substring_regex(encoded, regular))
        irregular = np.flatnonzero(~matches | (np.diff(starts) > MAX_LINE_CHARACTERS))
        end, text = len(encoded), ""
        if len(irregular):
            lines = [each.decode(errors="surrogateescape") for each in encoded.to_pylist()]
            # The last lines wait for the next block, in case a quoted cell runs on into it.
            end, resume = max(0, end - _MAX_LINES * bool(more)), 0
            for at in irregular[irregular < end].tolist():
                if at >= resume:
                    cells, used = _next_row(lines, at, separator, width)
                    if isinstance(cells, str):
                        reject(done + at + 1, cells)
                    quoted = (
                        [] if isinstance(cells, str) else ['"' + c.replace('"', '""') + '"' for c in cells]
                    )
                    resume = at + used
                    lines[at:resume] = [separator.join(quoted) + "\n", *[""] * (used - 1)]
            end = max(end, resume)
            data, text = "".join(lines[:end]).encode(), "".join(lines[end:])
        done += end
        yield _split_cells(data, separator, width)


def _whole_lines(file: IO[str], start: str) -> Iterator[str]:
    """`start` and the rest of the file in blocks, and then an empty one."""
    while block := start + file.read(BLOCK_CHARACTERS) + read_line(file):
        yield block.removesuffix("\n") + "\n"
        start = ""
    yield ""


def _encoded(text: str) -> bytes:
    return text.replace("\ufeff", "").encode(errors=MARK)


def _split_cells(data: bytes, separator: str, width: int) -> pa.Table:
    names = [str(at) for at in range(width)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(data or b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 2),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,  # Python encoded it.
        ),
    )


def _plain_block(data: bytes, separator: str, width: int) -> tuple[pa.Table, int] | None:
    """The rows and the count of lines, if every line is a row with no quotation mark."""
    # A line that is too long covers one of these stretches.
    half = MAX_LINE_CHARACTERS // 2
    if (
        b'"' in data
        or b"\xff" in data
        or any(data.find(b"\n", at, at + half) < 0 for at in range(0, len(data), half))
    ):
        return None
    try:
        lines = int(np.count_nonzero(np.frombuffer(data, "u1") == ord("\n")))
        return _split_cells(data, separator, width), lines
    except pa.ArrowInvalid:
        return None
