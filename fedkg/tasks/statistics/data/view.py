"""A table with the task that read it, and its rows as the queries see them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.tables.dates import clock_parser
from fedkg.tables.names import key, shown
from fedkg.tables.numbers import BLANKS
from fedkg.tables.options import ReadOptions
from fedkg.task.base import ColumnKind, Task
from fedkg.task.tabular.data.table import Column
from fedkg.task.units import Rows, Units
from fedkg.tasks.statistics.common.groups import group_of
from fedkg.tasks.statistics.common.layout import row_names
from fedkg.tasks.statistics.config import StatisticsSettings


@dataclass(frozen=True, eq=False)
class View:
    owner: Task
    table: Any
    options: ReadOptions
    strict_source: str | None = None
    """Its name in messages, if it was read strictly. At a job no row's content may raise an error."""

    def grouped(self, settings: StatisticsSettings) -> "Grouped":
        columns = _Columns(self)
        rows: dict[str, NDArray[Any]] = {}
        for number, query in enumerate(settings.queries):
            value = (
                columns.column(query.of.name, "number") if query.of else np.broadcast_to(0.0, len(columns))
            )
            group = np.where(np.isnan(value), -1, group_of(query, columns)).astype(np.int32)
            rows |= dict(zip(row_names(number), (group, value), strict=True))
        return Grouped(list(columns.named.ids), columns.named.unit, rows)

    def faults(self, settings: StatisticsSettings) -> Iterator[str]:
        """A sentence for each column that is missing, or has cells that are not of the declared kind."""
        columns = _Columns(self)
        for name, kind in settings.columns:
            if not columns.find(name, kind):
                has = [ours for ours in self.options.columns if columns.find(ours, kind)]
                yield f"no {kind} column {shown(name)} among {', '.join(map(shown, has[:20])) or 'none'}"
            elif kind != "text" and columns.find(name, "text"):
                cells = columns.column(name, "text")[np.isnan(columns.column(name, kind))]
                if bad := [cell for cell in cells if cell.lower() not in BLANKS]:
                    remedy = "; unless dates are written like 2025-01-31, set --date-format" * (
                        kind == "time"
                    )
                    yield f"{shown(name)} is not a {kind} in {len(bad):,} rows, as in {shown(bad[0])}{remedy}"


class _Columns:
    """By the job's names for them. One that the table lacks is all blank."""

    def __init__(self, view: View) -> None:
        self._view, self.named = view, view.owner.named_columns(view.table)
        self._read: dict[tuple[str | None, ColumnKind], NDArray[Any]] = {}

    def __len__(self) -> int:
        return len(self.named.unit)

    def find(self, name: str, kind: ColumnKind) -> str | None:
        return self._view.owner.find_column(self._view.options.columns, name, kind)

    def column(self, name: str, kind: ColumnKind) -> NDArray[Any]:
        if (wanted := (self.find(name, kind), kind)) not in self._read:
            self._read[wanted] = self._column(*wanted)
        return self._read[wanted]

    def index_in(self, name: str, values: Sequence[str]) -> NDArray[np.int64]:
        cells = Column.of(self.column(name, "text"))
        if self.find(name, "text") in self.named.by_key:
            listed = {key(value) or value: place for place, value in enumerate(values)}
            return cells.map(lambda word: listed.get(key(word) or word, -1), -1, np.int64)
        places = cells.index_in(values)
        return np.where(places < len(values), places, -1)

    def _column(self, ours: str | None, kind: ColumnKind) -> NDArray[Any]:
        if ours is None:
            return np.broadcast_to(np.array("", object) if kind == "text" else np.nan, len(self))
        if kind != "time" or ours in self._view.owner.column_kinds:
            return self.named.column(ours, kind)
        # No format is detected, since one unit's cells could then decide how another's are read.
        cells = Column.of(self.named.column(ours, "text"))
        return cells.map(clock_parser(self._view.options), np.nan, np.float64)


@dataclass(frozen=True, eq=False)
class Grouped:
    ids: list[str]
    unit: NDArray[Any]
    """Each row's index into `ids`."""
    rows: Rows
    """For each query, every row's group and measured value. A row with no value is in no group."""

    def units(self) -> Units:
        order = np.argsort(self.unit, kind="stable")
        starts = self.unit[order].searchsorted(np.arange(len(self.ids) + 1))

        def rows_of(number: int) -> Rows:
            own = order[starts[number] : starts[number + 1]]
            return {name: values[own] for name, values in self.rows.items()}

        return Units(self.ids, rows_of)

    @classmethod
    def concatenate(cls, parts: list["Grouped"]) -> "Grouped":
        """As in a job, a unit in two silos counts as two."""
        firsts = np.cumsum([0, *(len(part.ids) for part in parts)])
        return cls(
            [unit for part in parts for unit in part.ids],
            np.concatenate([part.unit + first for part, first in zip(parts, firsts, strict=False)]),
            {name: np.concatenate([part.rows[name] for part in parts]) for name in parts[0].rows},
        )
