"""Attributes: text columns, such as a department, that label whole series."""

from collections.abc import Iterable, Sequence

import numpy as np

from fedkg.tables.arrays import Texts
from fedkg.tasks.sales.data.table import SalesTable


def series_labels(table: SalesTable, name: str) -> Texts | None:
    """Each series' label, or None if the column changes within a series."""
    cells = table.column(name, "text")
    first: Texts = cells[table.starts[:-1]]
    return first if np.array_equal(cells, first[table.owner]) else None


def finest_attribute(tables: Sequence[SalesTable], names: Iterable[str], *, min_series: int) -> str | None:
    """The attribute with the most labels, of those that have `min_series` series a label on average."""
    most, counts = sum(len(table.series) for table in tables) / min_series, {}
    for name in names:
        labels = [series_labels(table, name) for table in tables]
        if all(each is not None for each in labels):
            counts[name] = len({label for each in labels if each is not None for label in each})
    return max((name for name in counts if 1 < counts[name] <= most), key=counts.__getitem__, default=None)
