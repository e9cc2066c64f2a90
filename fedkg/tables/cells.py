"""A table's cells in Arrow columns. Every method gives each row a value that depends on that row alone."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import Mask, Texts, number_texts
from fedkg.tables.limits import MAX_CELL_CHARACTERS
from fedkg.tables.names import shown
from fedkg.tables.options import ReadOptions
from fedkg.tables.stats import ReadStats
from fedkg.tables.threads import map_ahead
from fedkg.tables.typed import as_numpy, as_text, decoded
from fedkg.tables.write import unguard

_TIDY = "^[0-9A-Za-z]([ -~]*[!-~])?$"
"""Text that needs no cleaning."""


def encode(chunks: Iterable[pa.Array], kind: str = "large_string") -> tuple[pa.Array, NDArray[np.int32]]:
    """The distinct values and each row's index among them, so that each distinct cell is parsed once."""
    encoded = pc.dictionary_encode(pa.chunked_array(chunks, kind)).combine_chunks()
    pa.default_memory_pool().release_unused()
    return encoded.dictionary, as_numpy(encoded.indices)


@dataclass
class Cells:
    """Columns by our names for them. Unless `strict`, an unusable row is set aside instead of refused."""

    columns: dict[str, Any]
    """Arrow columns, or what `encode` made of them."""
    titles: dict[str, str]
    """Our name for each column -> the table's."""
    options: ReadOptions
    stats: ReadStats
    strict: bool
    keep: Mask
    key_columns: tuple[str, ...] = ()
    """The columns that tell the user which row a message is about."""
    spread: list[tuple[str, pa.ChunkedArray]] = field(default_factory=list)
    """The titles and cells of the columns that `Schema.spread` chose."""
    parts: list[tuple[str, int]] = field(default_factory=list)
    """For a table in several files, each one's name and first row."""

    def __len__(self) -> int:
        return len(self.keep)

    def __contains__(self, name: str) -> bool:
        return name in self.titles

    def settle(self, **formats: Any) -> None:
        self.options = self.options.model_copy(update=formats)

    def text(self, name: str) -> pa.ChunkedArray:
        if isinstance(column := self.columns[name], tuple):
            return pa.chunked_array([pc.take(*column)])
        return as_text(column, self.options.decimal)

    def encoded(self, name: str) -> tuple[pa.Array, NDArray[np.int32]]:
        if not isinstance(self.columns[name], tuple):
            self.columns[name] = encode(self.text(name).chunks)
            pa.default_memory_pool().release_unused()
        values, codes = self.columns[name]
        return values, codes

    def encode_together(self, names: Iterable[str]) -> None:
        """Has `encoded` ready for those of these columns that the table has, using several cores."""
        list(map_ahead(self.encoded, filter(self.__contains__, names)))

    def written(self, name: str) -> Texts:
        """Each row's cell, exactly as it was written."""
        values, codes = self.encoded(name)
        return np.array(decoded(values), object)[codes]

    def texts(self, name: str) -> tuple[Texts, NDArray[np.int32]]:
        """The column's distinct texts in order, and each row's index among them, or -1 where blank."""
        if name not in self:
            return np.array([], object), np.full(len(self), -1, np.int32)
        values, codes = self.encoded(name)
        words = decoded(values)
        for at in np.flatnonzero(~as_numpy(pc.match_substring_regex(values, _TIDY))).tolist():
            words[at] = unguard(unicodedata.normalize("NFC", words[at].replace("\0", "").strip()))
        if (too_long := np.fromiter(map(len, words), int, len(words)) > MAX_CELL_CHARACTERS).any():
            self.refuse(too_long[codes], name, f"is longer than {MAX_CELL_CHARACTERS:,} characters")
        # The empty text sorts first, which makes it -1.
        distinct, renumbered = number_texts(["", *words])
        return distinct[1:], (renumbered[1:] - 1)[codes]

    def matches(self, name: str, pattern: str) -> Mask:
        """Whether each row's whole cell matches, in any letter case and with any spaces around it."""
        values, codes = self.encoded(name)
        found = as_numpy(pc.match_substring_regex(values, rf"^\s*(?:{pattern})\s*$", ignore_case=True))
        return found[codes] if found.any() else np.zeros(len(self), bool)

    def release(self) -> None:
        """Free the cells' memory, once no column is left to read and no row to refuse."""
        self.columns.clear()
        pa.default_memory_pool().release_unused()

    def set_aside(self, rows: Mask, reason: str) -> None:
        if count := np.count_nonzero(rows & self.keep):
            self.stats.set_aside[reason] += int(count)
            self.keep &= ~rows

    def note(self, rows: Mask, anomaly: str) -> None:
        self.stats.noted[anomaly] += int(np.count_nonzero(rows & self.keep))

    def refuse(self, rows: Mask, name: str, problem: str) -> None:
        """Raise about the first of these rows; or, unless strict, set them aside."""
        if self.strict and (rows & self.keep).any():
            row = int(np.argmax(rows & self.keep))
            keys = "".join(f", {each} {self.cell(each, row)}" for each in self.key_columns if each != name)
            title = shown(self.titles[name])[1:-1]
            part, first = next(((f"{n}: ", at) for n, at in self.parts[::-1] if at <= row), ("", 0))
            where = f"{part}data row {row - first + 1:,}{keys}"
            raise InputError(f"{where}: {title} {self.cell(name, row)} {problem}")
        self.set_aside(rows, f"unusable {name}")

    def cell(self, name: str, row: int) -> str:
        return shown(decoded(self.text(name)[row : row + 1])[0])

    def require(self, blank: Mask, name: str) -> None:
        """Set aside the rows that lack this cell, such as a total below the data."""
        self.set_aside(blank, f"blank {name}")
        if self.strict and blank.any() and not self.keep.any():
            raise InputError(f"no usable rows: {shown(self.titles[name])} is blank")
