"""A `RowTable`, as `fedkg split` sees it."""

from functools import partial

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts, commonest, number_texts
from fedkg.task.split import Codes, Splittable, pack
from fedkg.task.tabular.data.table import RowTable

_REGION_COLUMNS = ("region", "state", "country", "city")
_MAX_CLASSES = 20


def splittable(table: RowTable, target: str) -> Splittable:
    """Silos are compared by `target`, or by the last column if the table has no such one."""
    name = table.find(target) or list(table.columns)[-1]
    column = table.columns[name]
    group: Codes = column.codes + 1
    if table.kinds[name] == "number" and len(column.words) > _MAX_CLASSES:
        numbers = np.nan_to_num(column.numbers())
        group = np.searchsorted(np.quantile(numbers, np.arange(1, 10) / 10), numbers)
    return Splittable(
        unit=table.unit.codes,
        group=group,
        feature=group,
        feature_name=name,
        column=partial(_column, table),
        regions=lambda count, _: pack(commonest(table.unit.codes, _region(table)), count),
        rows=lambda keep: table.select(keep).written(),
        public={},
    )


def _column(table: RowTable, name: str) -> tuple[Texts, Codes]:
    if not table.find(name):
        raise InputError(f"no column {name!r} to split by; choose from {', '.join(table.columns)}")
    return number_texts(text or "blank" for text in table.column(name).texts())


def _region(table: RowTable) -> Codes:
    if not (name := next(filter(table.find, _REGION_COLUMNS), None)):
        raise InputError(
            f"--by region needs one of the columns {', '.join(_REGION_COLUMNS)}; use --by column:NAME"
        )
    return _column(table, name)[1]
