"""Sales, from a file to privacy units."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts
from fedkg.tables.options import ReadOptions
from fedkg.tasks.interface import Context
from fedkg.tasks.sales import reading
from fedkg.tasks.sales.table import SalesTable
from fedkg.unit import Unit


def read(source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> SalesTable:
    return reading.read_sales(source, options or ReadOptions(), strict=strict)


def describe(table: SalesTable, public: None = None) -> dict[str, Any]:
    return {"rows": table.tally.rows, "units": len(table.series), "first": None, "last": None}


def without(table: SalesTable, forgotten: Callable[[str], bool]) -> SalesTable:
    gone = np.fromiter(map(forgotten, _unit_ids(table)), bool, len(table.series))
    return table.select(~gone[table.owner]) if gone.any() else table


def pack_public(source: Any, options: ReadOptions | None = None) -> bytes:
    if source is not None:
        raise InputError("a sales job takes no public table")
    return b""


def open_public(packed: bytes) -> None:
    if packed:
        raise InputError("a sales job takes no public table")


def suggest_settings(tables: Iterable[SalesTable], given: Mapping[str, Any]) -> dict[str, Any]:
    silos = list(tables)
    frequencies = sorted({table.frequency for table in silos})
    if len(frequencies) > 1:
        raise InputError(f"the silos mix {' and '.join(frequencies)} sales; a job has one frequency")
    settings = {"frequency": frequencies[0], "shared": _common_columns(silos), **given}
    if "known_ahead" in given:
        settings["known_ahead"] = [_spelling(name, silos) for name in given["known_ahead"]]
    return settings


def _common_columns(tables: list[SalesTable]) -> list[dict[str, str]]:
    common = []
    for name in tables[0].kinds:
        kinds = {table.kinds.get(table.find(name) or "") for table in tables}
        if None not in kinds:
            common.append({"name": name, "kind": "text" if "text" in kinds else "number"})
    return common


def _spelling(name: str, tables: list[SalesTable]) -> str:
    return next(filter(None, (table.find(name) for table in tables)), name)


def units(table: SalesTable, context: Context) -> Iterator[Unit]:
    columns = {"day": table.day, "sales": table.sales} | {
        f"column.{column.name}": table.column(column.name, column.kind) for column in context.settings.shared
    }
    members = defaultdict(list)
    for series, unit in enumerate(_unit_ids(table)):
        members[unit].append(np.arange(table.starts[series], table.starts[series + 1]))
    for unit, spans in sorted(members.items()):
        rows = np.concatenate(spans)
        within = np.repeat(np.arange(len(spans), dtype=np.int32), [len(span) for span in spans])
        yield Unit(unit, {"series": within} | {name: values[rows] for name, values in columns.items()})


def _unit_ids(table: SalesTable) -> Texts:
    return table.series if table.unit is None else table.unit
