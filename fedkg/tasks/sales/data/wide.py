"""Wide sheets, with a column for each period or for each series, as one row for each series and period."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fedkg.errors import InputError
from fedkg.tables.cells import Cells, encode
from fedkg.tables.dates import is_date
from fedkg.tables.limits import MAX_ROWS
from fedkg.tables.names import key
from fedkg.tables.options import ReadOptions
from fedkg.tables.schema import Header, NoHeader, Schema
from fedkg.tables.typed import as_text, text_array
from fedkg.tasks.sales.data.columns import DATE, MAX_FURTHER_COLUMNS, SERIES, UNIT
from fedkg.tasks.sales.data.options import SalesOptions
from fedkg.tasks.sales.data.sheets import PERIOD_NUMBER

# Patterns for keys. The first are figures over all of a row's periods, which would give its sales away.
_SUMMARIES = r".*(total|sum|average|avg|mean|ytd).*|q\d.*|(fy)?\d+"
_MEASURES = (
    r".*(price|cost|promo.*|discount|holiday|temp.*|stock|takings|turnover|amount|value|profit|customers|id)"
    r"|lat.*|lon.*|lng|open|year|month|week|day"
)
_CALENDAR = r"(year|quarter|month|week|weekday|day|dayofweek|unnamed\d+)?"


def _period_columns(names: list[str], options: ReadOptions) -> list[int]:
    def is_period(name: str) -> bool:
        numbered = getattr(options, "start_date", None) and re.fullmatch(PERIOD_NUMBER, name)
        return bool(numbered) or is_date(name, options.date_format)

    return [at for at, name in enumerate(names) if is_period(name)]


def _series_columns(header: Header, options: ReadOptions) -> list[int]:
    named = {key(title) for title in options.columns.values()} | {
        key(header.names[at]) for at in header.found["date"]
    }
    plain = map(key, header.names)
    return [at for at, name in enumerate(plain) if name not in named and not re.fullmatch(_CALENDAR, name)]


def wide_schema(own: SalesOptions, options: ReadOptions) -> Schema:
    if own.wide == "series":
        return Schema(
            fields=(DATE,),
            further=MAX_FURTHER_COLUMNS,
            skipped=".*",
            spread=lambda header: _series_columns(header, options),
            hint=lambda header: "it has no column beside the date" * (not header.missing),
        )
    return Schema(
        fields=(replace(SERIES, required=True), UNIT),
        further=MAX_FURTHER_COLUMNS,
        skipped=_SUMMARIES,
        spread=lambda header: _period_columns(header.names, options),
        hint=lambda header: "no column's title is a date; set --date-format" * (not header.missing),
    )


def detect_wide(error: NoHeader, options: ReadOptions) -> dict[str, Any] | None:
    """The options with which a table that has no long header can be read as a wide one."""
    for header in error.candidates:
        periods = _period_columns(header.names, options)
        labels = [name for at, name in enumerate(header.names) if at not in periods]
        if "date" in header.found:
            if "series_id" in header.found or "sales" in options.columns:
                return None
            names = [key(header.names[at]) for at in _series_columns(header, options)]
            measured = any(re.fullmatch(_MEASURES, name) for name in names)
            return {"wide": "series"} if len(names) > 1 and not measured else None
        if len(periods) > 1 and "series_id" in header.found:
            return {"wide": "periods"}
        # A title such as "From, 1 May 2025, To, 31 May 2025" has fewer dates than this.
        if len(periods) > 2 and periods[0] and "series_id" not in options.columns:
            return {
                "wide": "periods",
                "columns": options.columns | {"series_id": "+".join(labels[: periods[0]])},
            }
    return None


def wide_hint(error: NoHeader) -> str:
    """Advice for a table that could be wide, although `detect_wide` did not take it to be."""
    for header in error.candidates:
        numbered = sum(bool(re.fullmatch(PERIOD_NUMBER, name)) for name in header.names)
        if "series_id" in header.found and numbered > 2 and "d1" not in map(key, header.names):
            return "; if its columns are numbered periods, add --start-date and --frequency"
        if "series_id" in header.found and sum(is_date(name, "excel") for name in header.names) > 2:
            return "; if its columns are dates as serial numbers, add --date-format excel"
        if "date" in header.found and "series_id" not in header.found and len(header.names) > 2:
            return "; if each column is a series, add --wide series"
    return ""


def lengthen(cells: Cells, name: str) -> None:
    """The titles of the spread columns become the column `name`. An empty cell gives no row."""
    height, width = len(cells), len(cells.spread)
    if cells.strict and height * width > MAX_ROWS:
        raise InputError(f"more than {MAX_ROWS:,} rows once each cell has its own")
    texts = [as_text(column, cells.options.decimal) for _, column in cells.spread]
    values, codes = encode(chunk for text in texts for chunk in text.chunks)
    filled = np.array([bool(value.strip()) for value in values.cast(pa.large_binary()).to_pylist()], bool)
    chosen = np.flatnonzero(filled[codes] & np.tile(cells.keep, width))
    column, row = np.divmod(chosen, max(height, 1))
    own = {ours: cells.encoded(ours) for ours in cells.titles}
    cells.columns = {ours: (words, index[row]) for ours, (words, index) in own.items()}
    cells.columns[name] = text_array(title for title, _ in cells.spread), column.astype(np.int32)
    cells.columns["sales"] = values, codes[chosen]
    cells.titles |= {name: name, "sales": "sales"}
    cells.stats.rows += len(chosen) - int(np.count_nonzero(cells.keep))
    cells.keep, cells.spread = np.ones(len(chosen), bool), []
