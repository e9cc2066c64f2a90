"""A silo's personal sales model: forecasts and backtests. Nothing here loads torch."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.ids import match_ids
from fedkg.tables.names import key, shown
from fedkg.tables.options import Kind, ReadOptions
from fedkg.task.model import Model
from fedkg.tasks.sales.common.series import Column
from fedkg.tasks.sales.data.missing import for_personal_use
from fedkg.tasks.sales.data.options import Missing, SalesOptions
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.data.tables import without
from fedkg.tasks.sales.personal import planning, requests, storage
from fedkg.tasks.sales.personal.backtest import Backtest, backtest, choose_origins
from fedkg.tasks.sales.personal.forecaster import Forecaster
from fedkg.tasks.sales.personal.planning import Changes
from fedkg.tasks.sales.personal.prediction import predict_rows
from fedkg.tasks.sales.personal.results import Forecast, Grouping, as_forecast, checked_levels

if TYPE_CHECKING:
    import pandas
    import polars

    Source: TypeAlias = str | Path | pandas.DataFrame | polars.DataFrame

_log = logging.getLogger(__name__)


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
    cutoff: int | None = None
    """The first period that `forecaster` was not trained on."""

    def forecast(
        self,
        history: "Source | None",
        future: "Source | None" = None,
        options: ReadOptions | None = None,
        *,
        horizon: int | None = None,
        quantiles: Sequence[float] = (),
        total: bool = False,
        by: str | None = None,
        scenarios: Mapping[str, Changes] | None = None,
    ) -> Forecast:
        """Forecast each row of `future`, or the periods after the history, with an 80% interval.

        Args:
            history: A file or frame of past sales, with the columns that the model was trained on. Only rows
                before a series' first date in `future` are used. It may lack a series, or be None.
            future: A file or frame with `series_id`, `date` and the known-ahead columns. If it also
                spans a series' whole history, only the later rows are forecast.
            options: How to read both, such as their column names and date format. Detected by default.
            horizon: In place of `future`: how many periods after the history. By default the model's own.
            quantiles: Further levels to give, such as `[0.5, 0.95]`.
            total: Add up the dates, as for the demand over a lead time.
            by: Add up the series that have the same label in this column, or "all" of them.
            scenarios: Changes to known-ahead columns, as in `{"cut": {"price": "-10%", "promo": 1}}`.
                Each is forecast beside the unchanged "base".
        """
        if future is not None and horizon is not None:
            raise InputError("give the future rows or a horizon, not both")
        model, aliases = self.current(), {}
        past = None if history is None else model._read_history(history, options)
        if future is not None:
            wanted = requests.read_wanted(
                future, self._options(options), self.forecaster.schema.frequency, past
            )
        elif past is None:
            raise InputError("give the future rows, or a history to go on from")
        if past is not None:
            erasures, known = model.erasures, past.series
            past = for_personal_use(model.without_erased(past))
            if future is None:
                wanted = model.following_rows(past, horizon)
            else:
                aliases = match_ids(
                    (n for n in wanted.series if not (erasures and erasures.contains(n))), known
                )
                wanted = requests.without_past_dates(past, wanted, aliases)
        result = model.forecast_tables(
            past, wanted, aliases, quantiles=quantiles, total=total, by=by, scenarios=scenarios
        )
        if result.without_history:
            _log.warning("%s; they get the silo's typical sales", result.history_note())
        return result

    def backtest(
        self,
        history: "Source",
        options: ReadOptions | None = None,
        *,
        horizon: int | None = None,
        origins: int | None = None,
    ) -> Backtest:
        """Score forecasts of the history's last periods, beside naive forecasts.

        Args:
            history: A file or frame of past sales, with the columns that the model was trained on.
            options: How to read it. Detected by default.
            horizon: The periods in each forecast. By default the model's own.
            origins: How many forecasts, one after another. By default up to 3, on dates not trained on.
        """
        model = self.current()
        table = for_personal_use(model.without_erased(model._read_history(history, options)))
        return model.backtest_table(table, horizon, origins)

    def _options(self, options: ReadOptions | None) -> ReadOptions:
        frequency, options = self.forecaster.schema.frequency, options or ReadOptions()
        own = SalesOptions.of(options)
        if own.frequency not in (None, frequency):
            raise InputError(f"--frequency {own.frequency}: the model is for {frequency} sales")
        missing = own.missing or (None if own.orders else self.missing)
        return options.model_copy(
            update={"kinds": {**options.kinds, **self.kinds}, "frequency": frequency, "missing": missing}
        )

    def _read_history(self, history: "Source", given: ReadOptions | None) -> SalesTable:
        options, erasures = self._options(given), self.erasures
        if erasures and erasures.count and "unit" in erasures.columns:
            # The silo forgets whole stores, say, so it must be known whose each series is.
            options = options.model_copy(
                update={"columns": {"unit": erasures.columns["unit"]} | options.columns}
            )
        vouched = bool(given and SalesOptions.of(given).frequency)
        return requests.read_history(history, options, self.forecaster.schema.frequency, vouched=vouched)

    def without_erased(self, history: SalesTable) -> SalesTable:
        """The history less the series that the model's silo has forgotten."""
        erasures = self.erasures
        if not erasures or ("unit" in erasures.columns and history.unit is None):
            return history
        return without(history, erasures.contains)

    @property
    def _known_ahead(self) -> list[Column]:
        columns = self.forecaster.features.columns
        return [columns[name] for name in self.kinds if columns[name].ahead]

    def following_rows(self, history: SalesTable, horizon: int | None) -> SalesTable:
        """The future rows of a forecast that gives only a horizon."""
        periods = self.forecaster.schema.horizon if horizon is None else horizon
        return planning.following_rows(history, periods, self._known_ahead)

    def forecast_tables(
        self,
        history: SalesTable | None,
        future: SalesTable,
        aliases: Mapping[str, str] | None = None,
        *,
        quantiles: Sequence[float] = (),
        total: bool = False,
        by: str | None = None,
        scenarios: Mapping[str, Changes] | None = None,
    ) -> Forecast:
        """`forecast` for tables that are already read. `aliases` gives ids as the history spells them."""
        history = future.select(np.zeros(len(future), bool)) if history is None else history
        aliases, levels, frequency = (
            aliases or {},
            checked_levels(quantiles),
            self.forecaster.schema.frequency,
        )
        history, future = (replace(table, frequency=frequency) for table in (history, future))
        for name in self.kinds:
            if self.forecaster.features.columns[name].ahead and future.find(name) is None:
                raise InputError(f"the future rows lack the known-ahead column {shown(name)}")
            if len(history) and history.find(name) is None:
                raise InputError(f"the history lacks the column {shown(name)}, which the model reads")
        grouping = Grouping.of(history, future, aliases, by, total=total)
        futures = planning.with_scenarios(future, scenarios or {}, self._known_ahead)
        changed = {key(name) for changes in (scenarios or {}).values() for name in changes}
        for name in (name for name in self.forecaster.unused_columns if key(name) in changed):
            _log.warning(
                "%s did not help in the model's backtests, so changing it has little or no effect",
                shown(name),
            )
        said = {
            name: predict_rows(self.forecaster, self.typical_sales, history, rows, aliases)
            for name, rows in futures.items()
        }
        values, is_new = {name: each[0] for name, each in said.items()}, said[planning.BASE][1]
        return as_forecast(values, future, grouping, self.forecaster.uncertainty, levels, is_new)

    def backtest_table(self, history: SalesTable, horizon: int | None, origins: int | None) -> Backtest:
        """`backtest` for a table that is already read. Dates that the model trained on go to its trial."""
        horizon = self.forecaster.schema.horizon if horizon is None else horizon
        planning.check_horizon(horizon, history)
        chosen = choose_origins(history, horizon, origins, self.trial_cutoff)
        if self.trial_cutoff is None or chosen[0] < self.trial_cutoff:
            _log.warning(
                "the model may have trained on some of these dates, so expect larger errors in future"
            )

        def forecast(origin: int, past: SalesTable, future: SalesTable) -> Forecast:
            unseen = self.cutoff is not None and origin >= self.cutoff
            return (self if unseen else replace(self, forecaster=self.trial)).forecast_tables(past, future)

        return backtest(history, horizon, chosen, forecast)

    def write(self, folder: Path) -> None:
        names = ("kinds", "typical_sales", "trial_cutoff", "missing", "cutoff")
        storage.write(folder, self.forecaster, self.trial, **{name: getattr(self, name) for name in names})

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The inverse of `write`. `fedkg.load` also verifies the folder's checksums and reads its card."""
        return cls(**storage.read(folder))
