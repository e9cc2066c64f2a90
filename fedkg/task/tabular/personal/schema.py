"""How a silo's own columns become inputs. Bins and vocabularies here come from the silo's rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from fedkg.service.settings import Settings
from fedkg.tables.options import Kind
from fedkg.task.tabular.common.objectives import Array
from fedkg.task.tabular.data.table import Column, RowTable

_LINEAR_BINS = 16
_MAX_VALUES = 1000
_MIN_ROWS_PER_VALUE = 3


class OwnColumn(Settings):
    name: str
    kind: Kind
    values: tuple[str, ...] = ()
    edges: tuple[float, ...] = ()
    mean: float = 0
    deviation: float = 1

    @classmethod
    def fit(cls, name: str, kind: Kind, column: Column) -> Self | None:
        """None for a column that tells no rows apart, or only single rows, such as an invoice number."""
        if kind == "number":
            numbers = column.numbers().clip(-1e100, 1e100)
            known = numbers[~np.isnan(numbers)]
            if len(np.unique(numbers)) < 2:
                return None
            edges = np.unique(np.quantile(known, np.arange(1, _LINEAR_BINS) / _LINEAR_BINS)).tolist()
            return cls(name=name, kind=kind, edges=edges, mean=known.mean(), deviation=known.std() or 1)
        counts = np.bincount(column.codes + 1, minlength=len(column.words) + 1)[1:]
        frequent = np.argsort(-counts, kind="stable")[:_MAX_VALUES]
        frequent = frequent[
            (counts[frequent] >= _MIN_ROWS_PER_VALUE) & (counts[frequent] < len(column.codes))
        ]
        return cls(name=name, kind=kind, values=tuple(column.words[frequent])) if len(frequent) else None

    @property
    def indicators(self) -> int:
        return len(self.values or self.edges) + 2


@dataclass(frozen=True)
class OwnInputs:
    for_trees: Array
    """[rows, columns]: numbers, and the indices of categories."""
    categorical: list[int]
    for_linear: Any
    """Sparse: a constant, indicators of bins and categories, and standardised numbers."""

    def __getitem__(self, rows: Array) -> "OwnInputs":
        return OwnInputs(self.for_trees[rows], self.categorical, self.for_linear[rows])


def fit_columns(table: RowTable, target: str) -> tuple[OwnColumn, ...]:
    names = (name for name in table.columns if name != table.find(target))
    return tuple(filter(None, (OwnColumn.fit(n, table.kinds[n], table.columns[n]) for n in names)))


def own_inputs(columns: Iterable[OwnColumn], table: RowTable, features: Array) -> OwnInputs:
    """`features` are the task's own, [rows, features]."""
    raw, categorical, codes, standardised, width = [], [], [], [np.ones(len(table))], 0
    for place, own in enumerate(columns):
        column = table.column(own.name)
        if own.kind == "number":
            values = column.numbers()
            code = np.where(np.isnan(values), 0, 1 + np.searchsorted(own.edges, values))
            standardised.append(np.nan_to_num((values - own.mean) / own.deviation).clip(-5, 5))
        else:
            code = column.index_in(own.values) + 1
            values = code.astype(float)
            categorical.append(place)
        raw.append(values)
        codes.append(width + code)
        width += own.indicators
    index = np.array(codes, int).T.ravel()
    starts = len(codes) * np.arange(len(table) + 1)
    indicators = sparse.csr_array((np.ones(len(index)), index, starts), shape=(len(table), width))
    dense = sparse.csr_array(np.column_stack([*standardised, features]))
    return OwnInputs(
        np.column_stack([*raw, features]), categorical, sparse.hstack([dense, indicators], "csr")
    )
