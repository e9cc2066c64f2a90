"""Sales, as `fedkg split` sees them."""

from functools import partial
from typing import Any

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts, commonest, number_texts
from fedkg.tables.names import key
from fedkg.tables.options import ReadOptions
from fedkg.task.split import Codes, Splittable, pack
from fedkg.tasks.sales.data.missing import with_zeros
from fedkg.tasks.sales.data.reading import read_sales
from fedkg.tasks.sales.data.table import SalesTable

_REGION_COLUMNS = ("region", "state", "country", "city")


def splittable(source: Any, options: ReadOptions) -> Splittable:
    table = read_sales(source, options, strict=True)
    # The silos' files are read with no options, so they hold the zeros.
    table = with_zeros(table, table.span[1] if table.span else None)
    unit = number_texts(table.unit_ids)[1][table.owner]
    sales = np.nan_to_num(table.sales)
    decile = np.searchsorted(np.quantile(sales, np.arange(1, 10) / 10), sales) if len(table) else unit
    return Splittable(
        unit=unit,
        group=decile,
        feature=decile,
        feature_name="the size of sales",
        column=partial(_column, table),
        regions=lambda count, _: pack(commonest(unit, _region(table)), count),
        rows=lambda keep: table.select(keep).columns(),
        public={},
    )


def _column(table: SalesTable, name: str) -> tuple[Texts, Codes]:
    titles = {theirs: ours for ours, theirs in table.options.columns.items()}
    if own := table.find(name) or table.find(titles.get(name, "")):
        return number_texts(value or "blank" for value in table.column(own, "text"))
    if name == "series_id" or key(name) == key(table.options.columns["series_id"]):
        return table.series, table.owner
    raise InputError(f"no column {name!r} to split by; choose from {', '.join(['series_id', *table.kinds])}")


def _region(table: SalesTable) -> Codes:
    if not (name := next(filter(table.find, _REGION_COLUMNS), None)):
        raise InputError(
            f"--by region needs one of the columns {', '.join(_REGION_COLUMNS)}; use --by column:NAME"
        )
    return _column(table, name)[1]
