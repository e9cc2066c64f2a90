"""`POST /forecast`: one series' coming periods, the silo's totals, or a backtest."""

import datetime
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, StrictFloat, StrictInt, model_validator

from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.tables.names import key, shown
from fedkg.tables.options import Kind, ReadOptions
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.data.missing import for_personal_use
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.backtest import DEFAULT_ORIGINS, MAX_ORIGINS, Backtest
from fedkg.tasks.sales.personal.model import SalesModel
from fedkg.tasks.sales.personal.planning import MAX_SCENARIOS
from fedkg.tasks.sales.personal.requests import without_past_dates
from fedkg.tasks.sales.personal.results import MAX_QUANTILES, Forecast

_MAX_ROWS, _MAX_ANSWERS = 2_000_000, 100_000  # Forecasts that one request may compute, and be sent.
Text = Annotated[str, Field(max_length=1000)]


class FutureRow(Settings):
    date: datetime.date = Field(ge=datetime.date(1901, 1, 1), le=datetime.date(2199, 12, 31))
    columns: dict[Text, StrictFloat | bool | Text | None] = Field(
        default_factory=dict, max_length=500, description="Further columns by name; null is a blank."
    )


class PastRow(FutureRow):
    sales: StrictFloat | None


class Request(Settings):
    series_id: Text | None = Field(default=None, description="Without it, all of the silo's series.")
    future: list[FutureRow] | None = Field(
        default=None, min_length=1, max_length=1100, description="With known-ahead columns."
    )
    horizon: StrictInt | None = Field(
        default=None, ge=1, le=1100, description="In place of `future`: the periods after the history."
    )
    history: list[PastRow] | None = Field(
        default=None,
        max_length=10_000,
        description="By default the silo's own rows of the series. May be empty.",
    )
    quantiles: list[StrictFloat] = Field(default_factory=list, max_length=MAX_QUANTILES)
    total: bool = Field(default=False, description="Add up the dates, as over a lead time.")
    by: Text | None = Field(default=None, description='Add up the series by this column, or "all".')
    scenarios: dict[Text, Annotated[dict[Text, StrictFloat | Text], Field(max_length=500)]] = Field(
        default_factory=dict,
        max_length=MAX_SCENARIOS,
        description='Changes to known-ahead columns, as in {"cut": {"price": "-10%"}}.',
    )
    backtest: bool = Field(default=False, description="Score the history's last periods; forecast nothing.")
    origins: StrictInt | None = Field(
        default=None, ge=1, le=MAX_ORIGINS, description="A backtest's forecasts."
    )

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.future and self.horizon:
            raise ValueError("give future or horizon, not both")
        if self.series_id is None and (self.future or self.history is not None):
            raise ValueError("future and history need a series_id")
        if self.series_id is None and not (self.by or self.backtest):
            raise ValueError("give a series_id, or ask for totals with by")
        if self.backtest and (self.future or self.quantiles or self.total or self.by or self.scenarios):
            raise ValueError("a backtest takes only series_id, history, horizon and origins")
        if self.origins and not self.backtest:
            raise ValueError("origins are for a backtest")
        return self


class ForecastRow(Settings):
    date: datetime.date
    forecast: float
    lower: float
    upper: float
    quantiles: dict[str, float] | None = Field(default=None, description="By level.")
    last_date: datetime.date | None = Field(default=None, description="Of a total over dates.")
    label: str | None = Field(default=None, description="Of a total by a column.")
    scenario: str | None = None


class BacktestRow(Settings):
    method: str
    wape: float | None
    bias: float | None
    rmsse: float | None
    coverage: float | None
    rows: int


class Response(Settings):
    series_id: str | None
    history_rows: int = Field(
        description="Rows before the first date asked for. With none, the silo's typical sales decide."
    )
    forecasts: list[ForecastRow] = Field(description="By date, each with an 80% interval.")
    backtest: list[BacktestRow] | None = None


def example(model: SalesModel | None) -> dict[str, Any]:
    dates = np.datetime64("2025-03-03") + np.arange(4)
    if model:
        grid = model.forecaster.schema.grid
        dates = grid.first_day(grid.period(dates[:1].astype(int)) + np.arange(4)).astype("datetime64[D]")
    rows = [{"date": str(day), "columns": dict.fromkeys(model.kinds if model else ())} for day in dates]
    history = [row | {"sales": sales} for row, sales in zip(rows, (120, 135), strict=False)]
    return {"series_id": "an-item", "history": history, "future": rows[2:]}


def read_history(model: SalesModel, source: Any, options: ReadOptions) -> SalesTable:
    """As `forecast` reads it. The silo may yet forget a whole store, so each series' unit is kept."""
    if model.erasures and "unit" in model.erasures.columns:
        columns = {"unit": model.erasures.columns["unit"]} | options.columns
        options = options.model_copy(update={"columns": columns})
    return model._read_history(source, options)


def reads_table(request: Request) -> bool:
    return request.history is None


def answer(model: SalesModel, table: SalesTable, request: Request) -> Response:
    name = request.series_id
    if name is None:
        history = table
    elif request.history is None:
        history = table.only(name)
    else:
        history = model.without_erased(_table(model, name, request.history))
    horizon = len(request.future) if request.future else request.horizon or model.forecaster.schema.horizon
    repeats = (request.origins or DEFAULT_ORIGINS) if request.backtest else 1 + len(request.scenarios)
    _require_at_most(len(history.series) * horizon * repeats, _MAX_ROWS)
    count, history = len(history), for_personal_use(history)
    if request.backtest:
        scores = _scores(model.backtest_table(history, horizon, request.origins))
        return Response(series_id=name, history_rows=count, forecasts=[], backtest=scores)
    if request.future:
        future = without_past_dates(history, _table(model, name or "", request.future), {})
        count -= int(np.count_nonzero(history.day >= future.day[0]))
    else:
        future = model.following_rows(history, horizon)
    result = model.forecast_tables(
        history,
        future,
        quantiles=request.quantiles,
        total=request.total,
        by=request.by,
        scenarios=request.scenarios,
    )
    _require_at_most(len(result.day) * (1 + len(result.quantiles) // 4), _MAX_ANSWERS)
    return Response(series_id=name, history_rows=count, forecasts=_rows(result, labelled=bool(request.by)))


def _require_at_most(count: int, limit: int) -> None:
    if count > limit:
        raise InputError(f"{count:,} forecasts are over a request's limit of {limit:,}; use fedkg forecast")


def _rows(result: Forecast, *, labelled: bool) -> list[ForecastRow]:
    names = {"date": "day", "last_date": "last_day", **({"label": "series_id"} if labelled else {})}
    names |= {name: name for name in ("forecast", "lower", "upper", "scenario")}
    columns = {
        name: found.tolist() for name, own in names.items() if (found := getattr(result, own)) is not None
    }
    if result.quantiles:
        by_row = np.transpose(list(result.quantiles.values())).tolist()
        columns["quantiles"] = [dict(zip(map(str, result.quantiles), row, strict=True)) for row in by_row]
    return [
        ForecastRow(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)
    ]


def _scores(result: Backtest) -> list[BacktestRow]:
    """JSON has no NaN, so a score that does not apply is null."""
    columns = {name: [x if x == x else None for x in own.tolist()] for name, own in result.columns().items()}
    return [
        BacktestRow.parse(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)
    ]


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
