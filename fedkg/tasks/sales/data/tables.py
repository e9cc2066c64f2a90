"""Sales, from a file to privacy units."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import number_texts
from fedkg.tables.ids import spelt_alike
from fedkg.tables.names import key, shown
from fedkg.tables.options import Kind, ReadOptions
from fedkg.task.context import Context
from fedkg.task.units import NamedColumns, Rows, Units, UnitSpans
from fedkg.tasks.sales.common.calendar import TIME_GRIDS
from fedkg.tasks.sales.data import reading
from fedkg.tasks.sales.data.attributes import finest_attribute
from fedkg.tasks.sales.data.missing import for_release, with_zeros
from fedkg.tasks.sales.data.table import SalesTable

_DAY_S = 86_400.0
_SERIES_PER_CATEGORY = 15  # With fewer, on average, noise hides a category's profile.


def read(source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> SalesTable:
    return reading.read_sales(source, options or ReadOptions(), strict=strict)


def describe(table: SalesTable) -> dict[str, Any]:
    first, last = (
        str(np.datetime64(int(end(table.day)), "D")) if len(table) else None for end in (np.min, np.max)
    )
    period = TIME_GRIDS[table.frequency].period(table.day)
    spans = period[table.starts[1:] - 1] - period[table.starts[:-1]] + 1
    missing = "dates missing within a series" + ", counted as zero" * (table.missing == "zero")
    noted = {
        missing: int(spans.sum()) - len(table),
        "series ids spelt almost alike": sum(len(group) - 1 for group in spelt_alike(table.series)),
        "series with one row": int(np.count_nonzero(np.diff(table.starts) == 1)),
    } | {f"labels in {name} spelt almost alike": _spelt_alike(values) for name, values in table.texts.items()}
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
    last = table.day
    if table.sums_longer_periods:
        # A week that runs past the end holds rows from beyond it.
        grid = TIME_GRIDS[table.frequency]
        last = grid.first_day(grid.period(table.day) + 1).astype(np.int32) - 1
    inside = table.select((start / _DAY_S <= table.day) & (last < end / _DAY_S))
    return replace(inside, span=None)


def unit_spans(table: SalesTable) -> UnitSpans:
    ids, unit = number_texts(table.unit_ids)
    first, last = np.full(len(ids), np.inf), np.full(len(ids), -np.inf)
    np.minimum.at(first, unit, table.day[table.starts[:-1]] * _DAY_S)
    np.maximum.at(last, unit, table.day[table.starts[1:] - 1] * _DAY_S)
    rows = np.bincount(unit, np.diff(table.starts), len(ids)).astype(np.int64)
    return UnitSpans(ids.tolist(), first, last, rows)


def named_columns(table: SalesTable) -> NamedColumns:
    table = with_zeros(table)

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
    if "shared" not in given:
        texts = [column["name"] for column in settings["shared"] if column["kind"] == "text"]
        if category := finest_attribute(silos, texts, min_series=_SERIES_PER_CATEGORY):
            settings.setdefault("category", category)
    if "known_ahead" in given:
        settings["known_ahead"] = [_spelling(name, silos) for name in given["known_ahead"]]
    return settings


def require_known_ahead(tables: Sequence[SalesTable], settings: Mapping[str, Any]) -> None:
    names = settings.get("known_ahead")
    for name in map(str, names if isinstance(names, list | tuple) else ()):
        if key(name) != "sales" and not any(table.find(name) for table in tables):
            had = ", ".join(sorted({own for table in tables for own in table.kinds})) or "none"
            raise InputError(
                f"no silo has the known-ahead column {shown(name)}; their further columns: {had}"
            )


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
    shared = [column for column in context.settings.shared if table.find(column.name)]

    def columns_of(part: SalesTable) -> dict[str, Any]:
        further = {f"column.{column.name}": part.column(column.name, column.kind) for column in shared}
        return {"day": part.day, "sales": part.sales} | further

    columns = None if table.missing == "zero" or table.sums_longer_periods else columns_of(table)
    members = defaultdict(list)
    for series, unit in enumerate(table.unit_ids):
        members[unit].append(series)
    ids = sorted(members)

    def rows_of(number: int) -> Rows:
        spans = [np.arange(*table.starts[series : series + 2]) for series in members[ids[number]]]
        rows = np.concatenate(spans)
        if columns is None:
            starts = np.cumsum([0, *map(len, spans)])
            part = for_release(table.take(rows, np.array(members[ids[number]]), starts))
            return {"series": part.owner} | columns_of(part)
        within = np.repeat(np.arange(len(spans), dtype=np.int32), [len(span) for span in spans])
        return {"series": within} | {name: values[rows] for name, values in columns.items()}

    return Units(ids, rows_of)
