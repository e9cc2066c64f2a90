"""`POST /forecast`: one series' coming periods."""

import datetime
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, StrictFloat

from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.tables.names import key, shown
from fedkg.tables.options import Kind
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.data.missing import for_personal_use
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.model import SalesModel

Text = Annotated[str, Field(max_length=1000)]


class FutureRow(Settings):
    date: datetime.date
    columns: dict[Text, StrictFloat | bool | Text | None] = Field(
        default_factory=dict, max_length=500, description="Further columns by name; null is a blank."
    )


class PastRow(FutureRow):
    sales: StrictFloat | None


class Request(Settings):
    series_id: Text
    future: list[FutureRow] = Field(min_length=1, max_length=1100, description="With known-ahead columns.")
    history: list[PastRow] | None = Field(
        default=None,
        max_length=10_000,
        description="By default the silo's own rows of the series. May be empty.",
    )


class ForecastRow(Settings):
    date: datetime.date
    forecast: float
    lower: float
    upper: float


class Response(Settings):
    series_id: str
    history_rows: int = Field(description="0 for a new series, which gets the silo's typical sales.")
    forecasts: list[ForecastRow] = Field(description="By date, each with an 80% interval.")


def example(model: SalesModel | None) -> dict[str, Any]:
    dates = np.datetime64("2025-03-03") + np.arange(4)
    if model:
        grid = model.forecaster.schema.grid
        dates = grid.first_day(grid.period(dates[:1].astype(int)) + np.arange(4)).astype("datetime64[D]")
    rows = [{"date": str(day), "columns": dict.fromkeys(model.kinds if model else ())} for day in dates]
    history = [row | {"sales": sales} for row, sales in zip(rows, (120, 135), strict=False)]
    return {"series_id": "an-item", "history": history, "future": rows[2:]}


def reads_table(request: Request) -> bool:
    return request.history is None


def answer(model: SalesModel, table: SalesTable, request: Request) -> Response:
    if request.history is None:
        history = table.only(request.series_id)
    else:
        history = model.without_erased(_table(model, request.series_id, request.history))
    result = model.forecast_tables(
        for_personal_use(history), _table(model, request.series_id, request.future)
    )
    rows = zip(result.day.tolist(), result.forecast, result.lower, result.upper, strict=True)
    forecasts = [ForecastRow(date=day, forecast=mean, lower=low, upper=high) for day, mean, low, high in rows]
    return Response(series_id=request.series_id, history_rows=len(history), forecasts=forecasts)


def _table(model: SalesModel, series_id: str, rows: Sequence[FutureRow]) -> SalesTable:
    rows = sorted(rows, key=lambda row: row.date)
    dates = np.array([row.date for row in rows], "datetime64[D]")
    schema = model.forecaster.schema
    for repeat in np.flatnonzero(np.diff(schema.grid.period(dates.astype(int))) == 0):
        raise InputError(
            f"series {shown(series_id)} has a duplicate {schema.frequency} row for {dates[repeat + 1]}"
        )
    cells = [{key(name): value for name, value in row.columns.items()} for row in rows]
    columns = {
        name: _column(name, kind, [row.get(key(name)) for row in cells])
        for name, kind in model.kinds.items()
        if any(key(name) in row for row in cells)
    }
    return SalesTable(
        series=np.array([series_id], object),
        starts=np.array([0, len(rows)]),
        day=dates.astype(np.int32),
        sales=np.array([row.sales if isinstance(row, PastRow) else None for row in rows], float),
        numbers={name: values for name, values in columns.items() if values.dtype != object},
        texts={name: values for name, values in columns.items() if values.dtype == object},
        frequency=schema.frequency,
        missing=model.missing,
    )


def _column(name: str, kind: Kind, cells: list[float | str | None]) -> Array:
    """A text column of numbers stays numeric here: the table converts them as its reader would."""
    texts = [cell for cell in cells if isinstance(cell, str) and cell]
    if not texts:
        return np.array([None if cell == "" else cell for cell in cells], float)
    if kind == "number":
        raise InputError(f"column {shown(name)} holds numbers, not {shown(texts[0])}")
    if not all(isinstance(cell, str | None) for cell in cells):
        raise InputError(f"column {shown(name)} mixes text and numbers")
    return np.array([cell or "" for cell in cells], object)
