"""A silo's personal sales model: forecasting, saving and loading. Nothing here loads torch."""

import logging
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, TypeAlias

import numpy as np
import safetensors.numpy

from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.tables.ids import lacking_history, match_ids
from fedkg.tables.names import shown
from fedkg.tables.options import Kind, ReadOptions
from fedkg.task.model import Model
from fedkg.task.result import Result
from fedkg.tasks.sales.common.calendar import MAX_HISTORY_YEARS, Array
from fedkg.tasks.sales.common.seasonal_profile import Prior
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.common.teacher import Teacher, add_prefix, strip_prefix
from fedkg.tasks.sales.common.windows import Windows, build_windows
from fedkg.tasks.sales.data.missing import for_personal_use
from fedkg.tasks.sales.data.options import Missing, SalesOptions
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.data.tables import without
from fedkg.tasks.sales.personal import requests
from fedkg.tasks.sales.personal.calibration import Calibration
from fedkg.tasks.sales.personal.forecaster import Forecaster
from fedkg.tasks.sales.personal.splits import SeriesLoader, cached_calendar

if TYPE_CHECKING:
    import pandas
    import polars

    Source: TypeAlias = str | Path | pandas.DataFrame | polars.DataFrame

_log = logging.getLogger(__name__)

_METADATA_FILE, _WEIGHTS_FILE = "sales.json", "sales.safetensors"
_MAX_FUTURE_YEARS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Result):
    """One entry for each row asked for, sorted by series and date. `lower` to `upper` is an 80% interval."""

    series_id: Array
    date: Array
    """As text, the way that it was given. `day` has the same as `datetime64[D]`."""
    day: Array
    forecast: Array
    lower: Array
    upper: Array
    _: KW_ONLY
    without_history: tuple[str, ...] = ()
    """The series that had no earlier sales, and so got the silo's typical ones."""

    def history_note(self) -> str:
        return lacking_history(self.without_history, len(set(self.series_id)), "series")

    def columns(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("series_id", "date", "forecast", "lower", "upper")}

    def dates(self) -> dict[str, Array]:
        return {"date": self.day}


class _Metadata(Settings):
    format: Literal[1] = 1
    layout: FeatureSchema
    teacher: FeatureSchema | None
    choices: Calibration
    kinds: dict[str, Kind]
    usual_sales: tuple[float, float, float]
    trial_cutoff: int | None = None
    missing: Missing | None = "unknown"
    """Release 0.1.0 had no such choice."""


@dataclass(frozen=True, eq=False, repr=False)
class SalesModel(Model):
    """A silo's personal sales forecaster, from `fedkg.simulate` or `fedkg.load`."""

    forecaster: Forecaster
    trial: Forecaster
    """Trained without the validation periods. Reports and later fits score this one."""
    kinds: dict[str, Kind]
    """The silo's columns that the model reads."""
    typical_sales: tuple[float, float, float]
    """The median, first and last decile of the series' mean sales, for a series with no history."""
    trial_cutoff: int | None = None
    """The first period that `trial` was not trained on."""
    missing: Missing | None = None
    """What a period with no row meant in training, and so by default means in a history."""

    def forecast(
        self, history: "Source | None", future: "Source", options: ReadOptions | None = None
    ) -> Forecast:
        """Forecast each row of `future`, with an 80% interval.

        Args:
            history: A file or frame of past sales, with the columns that the model was trained on. Only rows
                before a series' first date in `future` are used. It may lack a series, or be None.
            future: A file or frame with `series_id`, `date` and the known-ahead columns. If it also
                spans a series' whole history, only the later rows are forecast.
            options: How to read both, such as their column names and date format. Detected by default.
        """
        frequency, options = self.forecaster.schema.frequency, options or ReadOptions()
        own = SalesOptions.of(options)
        if own.frequency not in (None, frequency):
            raise InputError(f"--frequency {own.frequency}: the model is for {frequency} sales")
        missing = own.missing or (None if own.orders else self.missing)
        options = options.model_copy(update={"kinds": self.kinds, "frequency": frequency, "missing": missing})
        model, past, aliases = self.current(), None, {}
        erasures = model.erasures
        if history is not None:
            columns = options.columns
            if erasures and erasures.count and "unit" in erasures.columns:
                # The silo forgets whole stores, say, so it must be known whose each series is.
                columns = {"unit": erasures.columns["unit"]} | columns
            with_units = options.model_copy(update={"columns": columns})
            past = requests.read_history(history, with_units, frequency, vouched=bool(own.frequency))
        wanted = requests.read_wanted(future, options, frequency, past)
        if past is not None:
            asked = (name for name in wanted.series if not (erasures and erasures.contains(name)))
            aliases, past = match_ids(asked, past.series), for_personal_use(model.without_erased(past))
            wanted = requests.without_past_dates(past, wanted, aliases)
        result = model.forecast_tables(past, wanted, aliases)
        if result.without_history:
            _log.warning("%s; they get the silo's typical sales", result.history_note())
        return result

    def without_erased(self, history: SalesTable) -> SalesTable:
        """The history less the series that the model's silo has forgotten."""
        erasures = self.erasures
        if not erasures or ("unit" in erasures.columns and history.unit is None):
            return history
        return without(history, erasures.contains)

    def forecast_tables(
        self, history: SalesTable | None, future: SalesTable, aliases: Mapping[str, str] | None = None
    ) -> Forecast:
        """`forecast` for tables that are already read. `aliases` gives ids as the history spells them."""
        history = future.select(np.zeros(len(future), bool)) if history is None else history
        schema = self.forecaster.schema
        for column in (column for column in schema.columns if column.name in self.kinds):
            if column.ahead and future.find(column.name) is None:
                raise InputError(f"the future rows lack the known-ahead column {shown(column.name)}")
            if len(history) and history.find(column.name) is None:
                raise InputError(f"the history lacks the column {shown(column.name)}, which the model reads")
        past, coming = SeriesLoader(history, schema), SeriesLoader(future, schema)
        spans = requests.history_spans(history, future, aliases or {})
        parts = [self._forecast_series(past, span, coming, index) for index, span in enumerate(spans)]
        new = tuple(name for name, (_, is_new) in zip(future.series, parts, strict=True) if is_new)
        values = np.concatenate([np.empty((3, 0)), *(part for part, _ in parts)], axis=1).astype(np.float32)
        day = future.day.astype("datetime64[D]")
        date = day.astype(str) if future.dates is None else future.dates
        return Forecast(future.series[future.owner], date, day, *values, without_history=new)

    def _forecast_series(
        self, history: SeriesLoader, span: slice, future: SeriesLoader, index: int
    ) -> tuple[Array, bool]:
        """Join a `span` of the history to one series' future rows, and forecast those. [3, rows]

        Also says whether the series had no history to use.
        """
        grid, rows = self.forecaster.schema.grid, future.span(index)
        periods, earlier = grid.period(future.table.day[rows]), grid.period(history.table.day[span])
        if periods[-1] - periods[0] > _MAX_FUTURE_YEARS * grid.year:
            name = shown(future.table.series[index])
            raise InputError(f"the future rows of series {name} span over {_MAX_FUTURE_YEARS} years")
        earlier = earlier[earlier < periods[0]]
        past = slice(span.start, span.start + len(earlier))
        observed = earlier[np.isfinite(history.table.sales[past])]
        observed = observed[observed > periods[0] - MAX_HISTORY_YEARS * grid.year]
        origin = max(observed[-1] + 1, periods[0] - grid.year) if len(observed) else periods[0]
        leads = periods - origin
        days = np.r_[history.table.day[past], future.table.day[rows]]
        sales = np.r_[history.table.sales[past], np.full(len(leads), np.nan)]
        cells = {name: np.r_[history.cells[name][past], own[rows]] for name, own in future.cells.items()}

        def build(schema: FeatureSchema, prior: Prior) -> Windows:
            series = schema.series(days, sales, cells, cached_calendar, future_periods=leads[-1])
            return build_windows(series, schema, prior, np.r_[origin - series.calendar.start], leads[-1] + 1)

        window = self.forecaster.windows(build)
        if not window["is_new"][0]:
            return self.forecaster.predict(window)[:, 0, leads], False
        relative = self.forecaster.predict(window | {"scale": np.ones(1)})[0, 0, leads]
        median, low, high = self.typical_sales
        return np.outer([median, min(low, median / 2), max(high, median * 2)], relative), True

    def write(self, folder: Path) -> None:
        student, teacher = self.forecaster, self.forecaster.teacher
        tensors = add_prefix("student", student.weights) | add_prefix("trial", self.trial.weights)
        weights = safetensors.numpy.save(tensors | (teacher.to_state() if teacher else {}))
        metadata = _Metadata(
            layout=student.schema,
            teacher=teacher.schema if teacher else None,
            choices=student.calibration,
            kinds=self.kinds,
            usual_sales=self.typical_sales,
            trial_cutoff=self.trial_cutoff,
            missing=self.missing,
        )
        (folder / _METADATA_FILE).write_text(metadata.model_dump_json(indent=1), encoding="utf-8")
        (folder / _WEIGHTS_FILE).write_bytes(weights)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The inverse of `write`. `fedkg.load` also verifies the folder's checksums and reads its card."""
        metadata = _Metadata.parse((folder / _METADATA_FILE).read_bytes(), folder / _METADATA_FILE)
        tensors = safetensors.numpy.load((folder / _WEIGHTS_FILE).read_bytes())
        teacher = Teacher.from_state(metadata.teacher, tensors) if metadata.teacher else None
        final, trial = (
            Forecaster(metadata.layout, strip_prefix(name, tensors), teacher, metadata.choices)
            for name in ("student", "trial")
        )
        return cls(
            final, trial, metadata.kinds, metadata.usual_sales, metadata.trial_cutoff, metadata.missing
        )
