"""A silo's personal sales model: forecasting, saving and loading. Nothing here loads torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import safetensors.numpy

from fedkg.errors import InputError
from fedkg.service import settings as base
from fedkg.tables.names import shown
from fedkg.tables.options import Kind, ReadOptions
from fedkg.task.model import Model
from fedkg.tasks.sales.common.calendar import YEARS_KEPT, Array
from fedkg.tasks.sales.common.seasonal_profile import Prior
from fedkg.tasks.sales.common.series import Layout
from fedkg.tasks.sales.common.teacher import Teacher, named, under
from fedkg.tasks.sales.common.windows import Windows, windows
from fedkg.tasks.sales.data import tables as data
from fedkg.tasks.sales.data.reading import read_future
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.calibration import Choices
from fedkg.tasks.sales.personal.forecaster import Forecaster, View
from fedkg.tasks.sales.personal.splits import Rows

_DESCRIPTION, _WEIGHTS = "sales.json", "sales.safetensors"
_FURTHEST_YEARS = 3


@dataclass(frozen=True)
class Forecast:
    """One entry for each row asked for, sorted by series and date. `lower` to `upper` is an 80% interval."""

    series_id: Array
    date: Array
    """As it was given."""
    forecast: Array
    lower: Array
    upper: Array

    def columns(self) -> dict[str, Array]:
        """What `pandas.DataFrame` and `polars.DataFrame` take."""
        return dict(vars(self))


class _Description(base.Settings):
    format: Literal[1] = 1
    layout: Layout
    teacher: Layout | None
    choices: Choices
    kinds: dict[str, Kind]
    usual_sales: tuple[float, float, float]


@dataclass(frozen=True, eq=False, repr=False)
class SalesModel(Model):
    forecaster: Forecaster
    trial: Forecaster
    """The same before it learnt from the validation periods: what reports and later fits measure."""
    kinds: dict[str, Kind]
    """The silo's columns that the model reads."""
    usual_sales: tuple[float, float, float]
    """The median, first and last decile of the silo's series: all that is known of a brand-new one."""

    def forecast(self, history: Any, future: Any, options: ReadOptions | None = None) -> Forecast:
        """Forecast the rows of `future` (series_id, date and the known-ahead columns).

        Each is a file, or a pandas or Polars frame. Of a series' history, only what came before its first
        date in `future` is used. `history` may be None, or lack a series.
        """
        options = options or ReadOptions()
        settled = {"kinds": self.kinds, "frequency": self.forecaster.layout.frequency}
        options = options.model_copy(update=settled)
        past = None if history is None else data.read(history, options)
        return self.forecast_tables(past, read_future(future, options))

    def forecast_tables(self, history: SalesTable | None, future: SalesTable) -> Forecast:
        self._check_columns(history, future)
        history = future.select(np.zeros(len(future), bool)) if history is None else history
        request = _Request(history, future, self.forecaster)
        answers = [self._answer(request, index) for index in range(len(future.series))]
        forecast, lower, upper = np.concatenate([np.empty((3, 0)), *answers], axis=1).astype(np.float32)
        dates = future.day.astype("datetime64[D]").astype(str) if future.dates is None else future.dates
        return Forecast(future.series[future.owner], dates, forecast, lower, upper)

    def _check_columns(self, history: SalesTable | None, future: SalesTable) -> None:
        for column in self.forecaster.layout.columns:
            if column.name not in self.kinds:
                continue
            if column.ahead and future.find(column.name) is None:
                raise InputError(f"the future rows lack the known-ahead column {shown(column.name)}")
            if history is not None and len(history) and history.find(column.name) is None:
                raise InputError(f"the history lacks the column {shown(column.name)}, which the model reads")

    def _answer(self, request: "_Request", index: int) -> Array:
        view, leads = request.view(index)
        seen = self.forecaster.look(view)
        if not seen["new"][0]:
            return self.forecaster.predict(seen)[:, 0, leads]
        shape = self.forecaster.predict(seen | {"scale": np.ones(1)})[0, 0, leads]
        median, low, high = self.usual_sales
        return np.outer([median, min(low, median / 2), max(high, median * 2)], shape)

    def write(self, folder: Path) -> None:
        student, teacher = self.forecaster, self.forecaster.teacher
        tensors = named("student", student.weights) | named("trial", self.trial.weights)
        weights = safetensors.numpy.save(tensors | (teacher.tensors() if teacher else {}))
        description = _Description(
            layout=student.layout,
            teacher=teacher.layout if teacher else None,
            choices=student.choices,
            kinds=self.kinds,
            usual_sales=self.usual_sales,
        )
        (folder / _DESCRIPTION).write_text(description.model_dump_json(indent=1), encoding="utf-8")
        (folder / _WEIGHTS).write_bytes(weights)

    @classmethod
    def load(cls, folder: Path) -> Self:
        said = _Description.parse((folder / _DESCRIPTION).read_bytes(), folder / _DESCRIPTION)
        tensors = safetensors.numpy.load((folder / _WEIGHTS).read_bytes())
        teacher = Teacher.of(said.teacher, tensors) if said.teacher else None
        final, trial = (
            Forecaster(said.layout, under(name, tensors), teacher, said.choices)
            for name in ("student", "trial")
        )
        return cls(final, trial, said.kinds, said.usual_sales)


class _Request:
    """Joins each series' history to its future rows."""

    def __init__(self, history: SalesTable, future: SalesTable, forecaster: Forecaster) -> None:
        self.clock = forecaster.layout.clock
        # The student's columns include the teacher's.
        self.history, self.future = Rows(history, forecaster.layout), Rows(future, forecaster.layout)
        self.known = {name: index for index, name in enumerate(history.series)}

    def view(self, index: int) -> tuple[View, Array]:
        """One series' window, and the lead of each of its future rows."""
        history, future = self.history.table, self.future.table
        name, wanted = future.series[index], self.future.span(index)
        periods = self.clock.period(future.day[wanted])
        if periods[-1] - periods[0] > _FURTHEST_YEARS * self.clock.year:
            raise InputError(f"the future rows of series {shown(name)} span over {_FURTHEST_YEARS} years")
        span = self.history.span(self.known[name]) if name in self.known else slice(0, 0)
        earlier = self.clock.period(history.day[span])
        past = slice(span.start, span.start + np.searchsorted(earlier, periods[0]))
        figures = earlier[: past.stop - past.start][np.isfinite(history.sales[past])]
        figures = figures[figures > periods[0] - YEARS_KEPT * self.clock.year]
        origin = max(figures[-1] + 1, periods[0] - self.clock.year) if len(figures) else periods[0]
        leads = periods - origin
        days = np.r_[history.day[past], future.day[wanted]]
        sales = np.r_[history.sales[past], np.full(len(leads), np.nan)]
        cells = {
            key: np.r_[values[past], self.future.cells[key][wanted]]
            for key, values in self.history.cells.items()
        }

        def view(layout: Layout, prior: Prior) -> Windows:
            series = layout.series(days, sales, cells, spare=leads[-1])
            return windows(series, layout, prior, np.array([origin - series.start]), leads[-1] + 1)

        return view, leads
