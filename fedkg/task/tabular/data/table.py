"""A table with columns of any names and types. Cells are kept as text, and a job converts each by itself."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedkg.tables.arrays import Texts, number_texts
from fedkg.tables.ids import loose
from fedkg.tables.names import key
from fedkg.tables.numbers import parse_number
from fedkg.tables.options import Kind, ReadOptions
from fedkg.tables.stats import ReadStats
from fedkg.task.tabular.columns import SharedColumn
from fedkg.task.units import NamedColumns, Rows, Units, UnitSpans

_is_plain_number = re.compile(r"-?[0-9]+(\.[0-9]+)?").fullmatch


@dataclass(frozen=True, eq=False)
class Column:
    """Every method gives each row a value that depends on that row's cell alone."""

    words: Texts
    """Distinct, and never empty text."""
    codes: NDArray[np.int32]
    """Each row's index into `words`, or -1 where it is blank."""
    decimal: str = "."

    @classmethod
    def of(cls, cells: Iterable[str]) -> Self:
        words, codes = number_texts(["", *cells])
        return cls(words[1:], codes[1:] - 1)

    def map(self, function: Callable[[str], Any], blank: Any, dtype: Any) -> NDArray[Any]:
        """Each row's `function(text)`, or `blank`."""
        return np.array([*map(function, self.words), blank], dtype)[self.codes]

    def texts(self) -> Texts:
        return np.append(self.words, np.array([""], object))[self.codes]

    @cached_property
    def parsed(self) -> NDArray[np.float64]:
        """NaN where blank, and infinite where the cell is not a number."""
        mark = self.decimal

        def parse(word: str) -> float:
            return float(word) if mark == "." and _is_plain_number(word) else parse_number(word, mark)

        return self.map(parse, math.nan, float)

    def numbers(self) -> NDArray[np.float64]:
        """NaN where the cell is blank or not a number."""
        return np.where(np.isinf(self.parsed), np.nan, self.parsed + 0.0)

    def index_in(self, values: Sequence[str]) -> NDArray[np.int64]:
        """Each row's place in `values`: -1 where blank, and `len(values)` for any other text."""
        exact = {value: place for place, value in enumerate(values)}
        alike = {loose(value): place for value, place in exact.items()}
        return self.map(lambda w: exact[w] if w in exact else alike.get(loose(w), len(values)), -1, int)

    def categories(self, declared: SharedColumn) -> NDArray[np.int64]:
        """From 0, the blank, up to `declared.categories`."""
        if declared.values:
            return self.index_in(declared.values) + 1
        buckets = declared.categories - 1
        return self.map(lambda word: 1 + zlib.crc32(loose(word).encode(errors="replace")) % buckets, 0, int)

    def select(self, rows: NDArray[Any]) -> Self:
        """Without the words that these rows do not use."""
        used, codes = np.unique(np.r_[-1, self.codes[rows]], return_inverse=True)
        return replace(self, words=self.words[used[1:]], codes=(codes[1:] - 1).astype(np.int32))


@dataclass(frozen=True, eq=False, kw_only=True)
class RowTable:
    """Rows in the order in which they were read."""

    unit: Column
    """Each row's privacy unit."""
    columns: Mapping[str, Column]
    """All others, by our names for them."""
    options: ReadOptions = field(default_factory=ReadOptions)
    stats: ReadStats = field(default_factory=ReadStats)
    source: str = "the table"
    """Its name in messages."""
    strict: bool = True
    """Whether a row's content may raise an error. At a job it may not."""

    def __len__(self) -> int:
        return len(self.unit.codes)

    @property
    def kinds(self) -> dict[str, Kind]:
        """The types that reading settled. They are for the silo's own use: a job declares its own."""
        return {name: self.options.kinds.get(name, "text") for name in self.columns}

    @property
    def names_units(self) -> bool:
        return "unit_id" in self.options.columns

    def find(self, name: str) -> str | None:
        """This table's spelling of a column's name, if it has the column."""
        return next((own for own in self.columns if key(own) == key(name)), None)

    def column(self, name: str) -> Column:
        """All blank if the table lacks it."""
        own = self.find(name)
        return self.columns[own] if own else Column(np.array([], object), np.full(len(self), -1, np.int32))

    def select(self, rows: NDArray[Any]) -> Self:
        columns = {name: column.select(rows) for name, column in self.columns.items()}
        return replace(self, unit=self.unit.select(rows), columns=columns)

    def without(self, forgotten: Callable[[str], bool]) -> Self:
        gone = self.unit.map(forgotten, False, bool)
        return self.select(~gone) if gone.any() else self

    def unit_spans(self) -> UnitSpans:
        ids = self.unit.words.tolist()
        return replace(UnitSpans.undated(ids), rows=np.bincount(self.unit.codes, minlength=len(ids)))

    def units(self, arrays: Rows, usable: NDArray[np.bool_] | None = None) -> Units:
        """Cut arrays that have one entry a row into units. A unit gets its `usable` rows, in their order."""
        rows = np.arange(len(self)) if usable is None else np.flatnonzero(usable)
        rows = rows[np.argsort(self.unit.codes[rows], kind="stable")]
        starts = np.searchsorted(self.unit.codes[rows], np.arange(len(self.unit.words) + 1)).tolist()
        ordered = {name: array[rows] for name, array in arrays.items()}
        return Units(
            self.unit.words.tolist(),
            lambda at: {name: array[starts[at] : starts[at + 1]] for name, array in ordered.items()},
        )

    def named_columns(self) -> NamedColumns:
        def column(name: str, kind: Kind) -> NDArray[Any]:
            return self.column(name).numbers() if kind == "number" else self.column(name).texts()

        return NamedColumns(ids=self.unit.words.tolist(), unit=self.unit.codes, column=column)

    def written(self) -> dict[str, Texts]:
        """The columns to write to a file, with decimal points."""
        columns: dict[str, Any] = {"unit_id": self.unit.texts()} if self.names_units else {}
        for name, column in self.columns.items():
            convert = column.decimal != "." and self.kinds[name] == "number"
            columns[name] = column.numbers() if convert else column.texts()
        return columns

    def describe(self) -> dict[str, Any]:
        """What `data check` prints."""
        blanks = {f"blank {name}": int((column.codes < 0).sum()) for name, column in self.columns.items()}
        return {
            "rows": self.stats.rows,
            "kept": len(self),
            "units": len(self.unit.words),
            "unit": "the rows of one unit_id" if self.names_units else "one row, since there is no unit_id",
            "last": None,
            "further_columns": self.kinds,
        } | self.stats.summary(self.options, blanks)


def concatenate(tables: Sequence[RowTable]) -> RowTable:
    """A column that a table lacks is blank in its rows. One that any table has as text is text."""
    names = {key(name): name for table in tables for name in table.columns}.values()
    parts = [(table, table.written()) for table in tables]

    def cells(name: str) -> Iterable[str]:
        for table, written in parts:
            own = table.find(name)
            yield from (
                str(cell) if cell == cell else "" for cell in (written[own] if own else [""] * len(table))
            )

    kinds = {
        name: "text"
        if any(table.kinds.get(table.find(name) or "") == "text" for table in tables)
        else "number"
        for name in names
    }
    return RowTable(
        unit=Column.of(f"{at}/{unit}" for at, table in enumerate(tables) for unit in table.unit.texts()),
        columns={name: Column.of(cells(name)) for name in names},
        options=ReadOptions.parse({"kinds": kinds}),
    )
