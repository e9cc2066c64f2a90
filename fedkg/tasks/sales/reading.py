from typing import Any

import numpy as np

from fedkg.tables.arrays import group_starts, number_texts
from fedkg.tables.tally import Tally
from fedkg.tables.thin import NUMBER, load
from fedkg.tasks.sales.table import SalesTable


def read_sales(source: Any, options: Any, *, strict: bool = True) -> SalesTable:
    c = load(source, {"sales": NUMBER})
    series, owner = number_texts(c.pop("series_id"))
    dates = c.pop("date")
    day = dates.astype("datetime64[D]").astype(np.int32)
    o = np.lexsort((day, owner))
    sales = c.pop("sales", np.full(len(o), np.nan))[o]
    numbers, texts = {}, {}
    for name, values in c.items():
        try:
            if options.kinds.get(name) == "text" or (values == "").all():
                raise ValueError
            numbers[name] = np.where(values == "", "nan", values).astype(float)[o]
        except ValueError:
            texts[name] = values[o]
    gaps = np.diff(np.unique(day))
    gap = gaps.min() if len(gaps) else 1
    frequency = options.frequency or ("daily" if gap < 7 else "weekly" if gap < 28 else "monthly")
    return SalesTable(
        series=series,
        starts=group_starts(owner, len(series))[1],
        day=day[o],
        sales=sales,
        numbers=numbers,
        texts=texts,
        frequency=frequency,
        dates=dates[o],
        options=options,
        tally=Tally(len(o)),
    )


read_future = read_sales
