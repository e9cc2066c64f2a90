"""Sales, from a file to privacy units."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import number_texts
from fedkg.tables.names import key
from fedkg.tables.options import Kind, ReadOptions
from fedkg.task.context import Context
from fedkg.task.units import NamedColumns, Rows, Units, UnitSpans
from fedkg.tasks.sales.common.calendar import TIME_GRIDS
from fedkg.tasks.sales.data import reading
from fedkg.tasks.sales.data.table import SalesTable

_DAY_S = 86_400.0


def read(source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> SalesTable:
    return reading.read_sales(source, options or ReadOptions(), strict=strict)


def describe(table: SalesTable) -> dict[str, Any]:
    first, last = (
        str(np.datetime64(int(end(table.day)), "D")) if len(table) else None for end in (np.min, np.max)
    )
    period = TIME_GRIDS[table.frequency].period(table.day)
    spans = period[table.starts[1:] - 1] - period[table.starts[:-1]] + 1
    noted = {"dates missing within a series": int(spans.sum()) - len(table)} | {
        f"labels in {name} spelt almost alike": _spelt_alike(values) for name, values in table.texts.items()
    }
    return {
        "rows": table.stats.rows,
        "kept": len(table),
        "units": len(set(table.unit_ids)),
        "series": len(table.series),
        "first": first,
        "last": last,
        "frequency": table.frequency,
        "further_columns": table.kinds,
    } | table.stats.summary(table.options, noted)


def _spelt_alike(labels: Iterable[str]) -> int:
    """How many labels differ from another only in letter case, accents or punctuation."""
    distinct = set(labels)
    return len(distinct) - len({key(label) or label for label in distinct})


def without(table: SalesTable, forgotten: Callable[[str], bool]) -> SalesTable:
    gone = np.fromiter(map(forgotten, table.unit_ids), bool, len(table.series))
    return table.select(~gone[table.owner]) if gone.any() else table


def within(table: SalesTable, start: float, end: float) -> SalesTable:
    return table.select((start / _DAY_S <= table.day) & (table.day < end / _DAY_S))


def unit_spans(table: SalesTable) -> UnitSpans:
    ids, unit = number_texts(table.unit_ids)
    first, last = np.full(len(ids), np.inf), np.full(len(ids), -np.inf)
    np.minimum.at(first, unit, table.day[table.starts[:-1]] * _DAY_S)
    np.maximum.at(last, unit, table.day[table.starts[1:] - 1] * _DAY_S)
    rows = np.bincount(unit, np.diff(table.starts), len(ids)).astype(np.int64)
    return UnitSpans(ids.tolist(), first, last, rows)


def named_columns(table: SalesTable) -> NamedColumns:
    def column(name: str, kind: Kind) -> NDArray[Any]:
        match name:
            case "series_id":
                return table.series[table.owner]
            case "date":
                return table.day * _DAY_S
            case "sales":
                return table.sales
        return table.column(name, kind)

    ids, unit = number_texts(table.unit_ids)
    return NamedColumns(ids=ids.tolist(), unit=unit[table.owner], column=column)


def suggest_settings(tables: Iterable[SalesTable], given: Mapping[str, Any]) -> dict[str, Any]:
    silos = list(tables)
    # A silo with one row for each series cannot tell how often it has one.
    telling = [table for table in silos if len(table) > len(table.series)] or silos
    frequencies = sorted({table.frequency for table in telling})
    if len(frequencies) > 1:
        raise InputError(f"the silos mix {' and '.join(frequencies)} sales; a job has one frequency")
    settings = {"frequency": frequencies[0], "shared": _common_columns(silos), **given}
    if "known_ahead" in given:
        settings["known_ahead"] = [_spelling(name, silos) for name in given["known_ahead"]]
    return settings


def _common_columns(tables: list[SalesTable]) -> list[dict[str, str]]:
    names = [name for name in tables[0].kinds if all(table.find(name) for table in tables)]
    return [{"name": name, "kind": _common_kind(name, tables)} for name in names]


def _common_kind(name: str, tables: list[SalesTable]) -> str:
    """Numbers, unless a silo has labels there. One with only blanks and zeros goes along with the others."""
    texts = [table.texts[own] for table in tables if (own := table.find(name) or "") in table.texts]
    labelled = any(set(values) - {"", "0"} for values in texts)
    return "text" if labelled or len(texts) == len(tables) else "number"


def _spelling(name: str, tables: list[SalesTable]) -> str:
    return next(filter(None, (table.find(name) for table in tables)), name)


def units(table: SalesTable, context: Context) -> Units:
    # Columns that the table lacks take no memory, or a job could name enough to exhaust it on a large unit.
    shared = (column for column in context.settings.shared if table.find(column.name))
    columns: dict[str, Any] = {"day": table.day, "sales": table.sales} | {
        f"column.{column.name}": table.column(column.name, column.kind) for column in shared
    }
    members = defaultdict(list)
    for series, unit in enumerate(table.unit_ids):
        members[unit].append(series)
    ids = sorted(members)

    def rows_of(number: int) -> Rows:
        spans = [np.arange(*table.starts[series : series + 2]) for series in members[ids[number]]]
        rows = np.concatenate(spans)
        within = np.repeat(np.arange(len(spans), dtype=np.int32), [len(span) for span in spans])
        return {"series": within} | {name: values[rows] for name, values in columns.items()}

    return Units(ids, rows_of)
