"""A table that has been split into cells, and is read one column at a time.

Every method gives one value for each row, worked out from that row alone.
"""

import unicodedata
from bisect import bisect_left
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts, find_hashes, number_texts
from fedkg.tables.layout import Header
from fedkg.tables.limits import MAX_CELL_CHARACTERS
from fedkg.tables.names import shown
from fedkg.tables.options import ReadOptions
from fedkg.tables.tally import Tally
from fedkg.tables.workspace import with_room
from fedkg.tables.write import unguard

Mask = NDArray[np.bool_]


def _clean(words: list[str]) -> list[str]:
    together = "\n".join(words)
    if "\0" not in together and "'" not in together and unicodedata.is_normalized("NFC", together):
        return list(map(str.strip, words))
    return [unguard(unicodedata.normalize("NFC", word.replace("\0", "").strip())) for word in words]


class Cells:
    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        header: Header,
        options: ReadOptions,
        tally: Tally,
        *,
        strict: bool,
        ordered: bool,
    ) -> None:
        self.database, self.tally, self.strict = database, tally, strict
        self._ordered = ordered
        self._shortcuts = header.shortcuts()
        self._joiners = {each.name: each.joiner for each in header.layout.fields}
        columns = header.columns()
        self.titles = {ours: "+".join(header.names[at] for at in found) for ours, found in columns.items()}
        """Our name for each column -> the table's."""
        self.options = options.model_copy(update={"columns": dict(self.titles)})
        self._parts = {ours: [f"c{at}" for at in found] for ours, found in columns.items()}
        read = {at for found in columns.values() for at in found}
        tally.ignored_columns = tuple(name for at, name in enumerate(header.names) if name and at not in read)
        self.labels: tuple[str, ...] = ()
        """The columns that tell the user which row a message is about."""
        self._survey()

    def _survey(self) -> None:
        self._types = {name: kind for name, kind, *_ in self.database.execute("describe cells").fetchall()}
        [(rows,)] = self.database.execute("select count(*) from cells").fetchall()
        self.keep: Mask = np.ones(rows, bool)
        self.tally.rows += rows

    def reshape(self, columns: dict[str, str], parameters: dict[str, Any]) -> None:
        """Replace the table by one whose columns are these SQL expressions."""
        picks = ", ".join(f"{sql} as c{at}" for at, sql in enumerate(columns.values()))
        query = f"create or replace table cells as select {picks} from cells"
        with_room(self.database, lambda: self.database.execute(query, parameters))
        self.titles = {ours: ours for ours in columns}
        self._parts = {ours: [f"c{at}"] for at, ours in enumerate(columns)}
        self.tally.rows -= len(self)
        self._survey()

    def __len__(self) -> int:
        return len(self.keep)

    def __contains__(self, name: str) -> bool:
        return name in self.titles

    def settle(self, **formats: Any) -> None:
        self.options = self.options.model_copy(update=formats)

    def stored_number(self, name: str) -> str | None:
        """SQL for the column, if the source stores it as numbers rather than as text."""
        part, *others = self._parts[name]
        kind = self._types[part]
        if others or not (
            kind in ("DOUBLE", "FLOAT", "INTEGER") or kind.endswith("INT") or kind.startswith("DECIMAL")
        ):
            return None
        return f"{part}::varchar::double" if kind == "FLOAT" else f"{part}::double"

    def text(self, name: str) -> str:
        """SQL for the column as text, which is null where blank."""
        parts = [self._as_text(part) for part in self._parts[name]]
        if len(parts) == 1:
            return parts[0]
        return "(" + f" || '{self._joiners.get(name, '/')}' || ".join(f"trim({part})" for part in parts) + ")"

    def halves(self, name: str) -> tuple[str, str]:
        """SQL for the cells that the column's shortcut parsed, and for the text of the others."""
        part, *others = self._parts[name]
        parsed = part.replace("c", "q")
        return (parsed, part) if parsed in self._types and not others else ("null::double", self.text(name))

    def _as_text(self, part: str) -> str:
        if (parsed := part.replace("c", "q")) in self._types:
            return f"coalesce({part}, {self._shortcuts[int(part[1:])].spell.format(parsed)})"
        if self._types[part] in ("DOUBLE", "FLOAT"):
            # One blank turns a frame's whole numbers into floats, and the id 7 must not become 7.0.
            return rf"nullif(regexp_replace({part}::varchar, '\.0$', ''), 'nan')"
        if self._types[part] == "TIMESTAMP WITH TIME ZONE":
            return f"(make_timestamp(try(epoch_us({part})))::varchar || 'Z')"
        return f"({part}::varchar)"

    def fetch(self, *expressions: str, rest: str = "") -> list[NDArray[Any]]:
        """The values of SQL expressions that are never null, in row order unless `rest` joins or groups."""
        picks = ", ".join(f"{sql} as v{at}" for at, sql in enumerate(expressions))
        columns = with_room(self.database, self.database.sql(f"select {picks} from cells {rest}").fetchnumpy)
        return [np.asarray(values) for values in columns.values()]

    def written(self, name: str, rows: Mask) -> list[str]:
        """The text of the cells in some rows."""
        if not rows.any():
            return []
        self.database.register("wanted", {"row": np.flatnonzero(rows)})
        rest = "where cells.rowid in (from wanted) order by cells.rowid"
        return list(self.fetch(f"coalesce({self.text(name)}, '')", rest=rest)[0])

    def texts(self, name: str) -> tuple[Texts, NDArray[np.int32]]:
        """The column's distinct texts in order, and each row's index among them, or -1 where blank."""
        if name not in self:
            return np.array([], object), np.full(len(self), -1, np.int32)
        words, codes = self._words(name)
        cleaned = _clean(words)
        if cleaned == words and "" not in words[:1]:
            distinct = np.array(words, object)
        else:
            # The empty text sorts first, which makes it -1.
            distinct, renumbered = number_texts(["", *cleaned])
            distinct, codes = distinct[1:], (renumbered[1:] - 1)[codes]
        if max(map(len, cleaned), default=0) > MAX_CELL_CHARACTERS:
            too_long = np.array([*(len(word) > MAX_CELL_CHARACTERS for word in distinct), False])
            self.refuse(too_long[codes], name, f"is longer than {MAX_CELL_CHARACTERS:,} characters")
        return distinct, codes

    def _words(self, name: str) -> tuple[list[str], NDArray[np.int32]]:
        """The distinct cells as they were written, in order, and each row's index among them."""
        word = f"coalesce({self.text(name)}, '')"
        distinct, known = self.fetch(word, "hash(v0)", rest="group by v0 order by v0")
        words = distinct.tolist()
        # Matching rows by hash takes half the time of matching them by text.
        codes = find_hashes(known, self.fetch(f"hash({word})")[0])
        ordered = np.sort(known)
        if len(shared := ordered[1:][ordered[1:] == ordered[:-1]]):
            doubtful = np.isin(known, shared)[codes]
            codes[doubtful] = [bisect_left(words, text) for text in self.written(name, doubtful)]
        return words, codes

    def forget(self) -> None:
        """Give back the cells' memory, once no column is left to read and no row to refuse."""
        self.database.close()

    def set_aside(self, rows: Mask, reason: str) -> None:
        if count := np.count_nonzero(rows & self.keep):
            self.tally.set_aside[reason] += int(count)
            self.keep &= ~rows

    def note(self, rows: Mask, oddity: str) -> None:
        if count := np.count_nonzero(rows & self.keep):
            self.tally.noted[oddity] += int(count)

    def refuse(self, rows: Mask, name: str, problem: str) -> None:
        """Raise about the first of these rows; or, unless strict, set them aside."""
        if self.strict and (rows & self.keep).any():
            row = int(np.argmax(rows & self.keep))
            labels = "".join(f", {label} {self.cell(label, row)}" for label in self.labels if label != name)
            where = f"data row {row + 1:,}" if self._ordered else "a row"
            title = shown(self.titles[name])[1:-1]
            raise InputError(f"{where}{labels}: {title} {self.cell(name, row)} {problem}")
        self.set_aside(rows, f"unusable {name}")

    def cell(self, name: str, row: int) -> str:
        return shown(self.fetch(f"coalesce({self.text(name)}, '')", rest=f"where rowid = {row}")[0][0])

    def require(self, blank: Mask, name: str) -> None:
        """Set aside the rows that lack this cell, such as a total below the data."""
        self.set_aside(blank, f"blank {name}")
        if self.strict and blank.any() and not self.keep.any():
            raise InputError(f"no usable rows: {shown(self.titles[name])} is blank")
