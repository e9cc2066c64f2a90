"""Reads a `RowTable`: a silo's rows, or the rows that a model is asked about."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from fedkg.tables.cells import Cells
from fedkg.tables.ids import TOTAL
from fedkg.tables.kinds import detect_kind
from fedkg.tables.names import key
from fedkg.tables.numbers import read_numbers, settle_decimal
from fedkg.tables.options import Kind, ReadOptions
from fedkg.tables.schema import Field, Schema
from fedkg.tables.source import open_table
from fedkg.task.tabular.data.table import Column, RowTable
from fedkg_crypto.hashing import sha256

MAX_COLUMNS = 1000
_UNIT_ID = Field(
    "unit_id", "user_id customer_id patient_id person_id member_id client_id account_id", required=False
)


def read_table(source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> RowTable:
    """All of a table's columns. Unless `strict`, no row's content can raise or affect another unit."""
    schema = Schema(fields=(_UNIT_ID,), further=MAX_COLUMNS, min_columns=2, dated=False)
    with open_table(source, schema, options or ReadOptions(), strict=strict) as cells:
        unit = Column(*cells.texts("unit_id"))
        if "unit_id" in cells:
            cells.require(unit.codes < 0, "unit_id")
            cells.set_aside(cells.matches("unit_id", TOTAL), "total")
        elif strict:
            _refuse_final_total(cells)
        table = _table(cells, unit, source).select(cells.keep)
    if table.names_units:
        return table
    return replace(table, unit=Column.of(_content_ids(list(table.columns.values()))))


def read_rows(
    source: Any, options: ReadOptions | None, kinds: Mapping[str, Kind], titles: Mapping[str, str]
) -> RowTable:
    """Every row, with just these columns. Each may also go by the title that it had in training."""
    fields = [Field(name, key(titles.get(name, ""))) for name in kinds]
    unit_id = Field("unit_id", key(titles.get("unit_id", "")), required=False)
    options = (options or ReadOptions()).model_copy(update={"kinds": dict(kinds)})
    with open_table(source, Schema(fields=(unit_id, *fields), dated=False), options) as cells:
        return _table(cells, Column(*cells.texts("unit_id")), source)


def _refuse_final_total(cells: Cells) -> None:
    """With no ids, "Total" may be an ordinary label, unless the last row alone has it."""
    for name in cells.titles:
        total = cells.matches(name, TOTAL)
        if np.count_nonzero(total) == 1 and not cells.keep[np.argmax(total) + 1 :].any():
            cells.refuse(total, name, "looks like a total of the rows above; remove that row")


def _table(cells: Cells, unit: Column, source: Any) -> RowTable:
    names = [name for name in cells.titles if name != "unit_id"]
    cells.key_columns = ("unit_id",) if "unit_id" in cells else ()
    given = {key(name): kind for name, kind in cells.options.kinds.items()}
    kinds = {name: given.get(key(name)) or detect_kind(cells, name) for name in names}
    cells.settle(kinds=kinds)
    numeric, labels = ([name for name in names if kinds[name] == kind] for kind in ("number", "text"))
    owner = unit.codes if "unit_id" in cells else np.arange(len(cells), dtype=np.int32)
    settle_decimal(cells, numeric, labels, owner)
    # At a job such a cell is a blank. Setting its row aside would depend on a type that other rows decided.
    for name in numeric if cells.strict else ():
        read_numbers(cells, name, f" (if the column holds labels, use --text {name})")
    return RowTable(
        unit=unit,
        columns={name: Column(*cells.texts(name), cells.options.decimal or ".") for name in names},
        options=cells.options,
        stats=cells.stats,
        source=str(source) if isinstance(source, str | PathLike) else "the data frame",
        strict=cells.strict,
    )


def _content_ids(columns: Sequence[Column]) -> Iterator[str]:
    """A digest of each row's cells, and a count of the equal rows before it.

    Equal rows are interchangeable, so adding or removing one, anywhere, adds or removes exactly one id.
    """
    seen: Counter[str] = Counter()
    for row in zip(*(column.texts() for column in columns), strict=True):
        digest = sha256(json.dumps(row).encode())[:16].hex()
        seen[digest] += 1
        yield f"{digest}-{seen[digest]}"
