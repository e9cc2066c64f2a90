"""The sales sections of a job's report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedkg.reports.charts import INK, Mark, Plot
from fedkg.reports.section import Figure, Section, counted
from fedkg.task.context import Context
from fedkg.task.stage import State
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.seasonal_profile import COMPONENTS, DesignMatrix
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.common.windows import Windows, select
from fedkg.tasks.sales.config import PERIOD_NAMES, PRIOR_MEAN
from fedkg.tasks.sales.data.missing import for_personal_use
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal import metrics, rademacher
from fedkg.tasks.sales.personal.model import SalesModel
from fedkg.tasks.sales.personal.splits import ValidationSplit

_MAX_SERIES, _SAMPLE_ROWS = 24, 7


@dataclass(frozen=True)
class _Backtest:
    """A model's forecasts of the latest periods of some of a silo's series."""

    table: SalesTable
    model: SalesModel
    training: Windows
    test: Windows
    predictions: Array

    def scores(self) -> list[float]:
        actual, (forecast, lower, upper) = self.test["sales"], self.predictions
        earlier = self.model.trial.schema.grid.period(self.table.day) < self.test["origin"].min()
        by_series, peaks = [], np.zeros(actual.shape, bool)
        for index in np.unique(self.test["series"]):
            own, rows = self.test["series"] == index, slice(*self.table.starts[index : index + 2])
            history = self.table.sales[rows][earlier[rows]]
            pair = actual[own], forecast[own]
            by_series.append([metrics.rmsse(*pair, history), metrics.r_squared(*pair)])
            peaks[own] = metrics.peaks(actual[own])
        return [
            metrics.wape(actual, forecast),
            metrics.mape(actual, forecast),
            *map(metrics.mean, np.array(by_series).T),
            metrics.wape(actual[peaks], forecast[peaks]),
            metrics.coverage(actual, lower, upper),
        ]

    def example(self) -> tuple[str, Array, Array, Array]:
        """One series' name, and the dates, sales and (forecast, lower, upper) of its latest whole forecast.

        As many periods again come before it, with no forecast. Sales are NaN where a period has no row.
        """
        index, horizon = np.bincount(self.test["series"]).argmax(), self.predictions.shape[-1]
        rows, grid = self.table.owner == index, self.model.trial.schema.grid
        dated, own = grid.period(self.table.day[rows]), np.flatnonzero(self.test["series"] == index)
        window = own[np.abs(self.test["origin"][own] + horizon - dated[-1] - 1).argmin()]
        periods = self.test["origin"][window] + np.arange(-horizon, horizon)
        predictions = np.hstack([np.full((3, horizon), np.nan), self.predictions[:, window]])
        kept = (dated[0] <= periods) & (periods <= dated[-1])
        days = grid.later(self.table.day[rows][-1:], periods[kept] - dated[-1])
        sales = dict(zip(dated.tolist(), self.table.sales[rows], strict=True))
        actual = np.array([sales.get(period, np.nan) for period in periods[kept].tolist()])
        return self.table.series[index], days.astype("datetime64[D]"), actual, predictions[:, kept]


def _backtest(table: SalesTable, model: SalesModel, seed: int, series: int) -> _Backtest | None:
    table = for_personal_use(table)
    split = ValidationSplit.sample(table, model.trial.schema, seed)
    validated = list(split.held_out().origins)
    if not validated:
        return None
    chosen = np.random.default_rng(seed).permutation(validated)[:series].tolist()
    windows = model.trial.windows(replace(split, origins={i: split.origins[i] for i in chosen}))
    held_out = windows["origin"] >= split.cutoff
    test = select(windows, held_out)
    return _Backtest(table, model, split.training(windows), test, model.trial.predict(test))


def silo_sections(context: Context, silos: Mapping[str, tuple[SalesTable, SalesModel]]) -> list[Section]:
    backtests = {name: _backtest(*silo, context.seed, _MAX_SERIES) for name, silo in silos.items()}
    tests = {name: test for name, test in backtests.items() if test is not None}
    return (
        [_forecasts(tests, context), _accuracy(tests, context), _generalisation(tests, context.seed)]
        if tests
        else []
    )


def _ahead(context: Context) -> str:
    return f"up to {counted(context.settings.periods_ahead, PERIOD_NAMES[context.settings.frequency])} ahead"


def explain_scores(context: Context) -> list[str]:
    return [
        "WAPE is the sum of absolute errors over the sum of sales, so lower is better. The forecasts were "
        f"{_ahead(context)}. The seasonal naive forecast repeats the last known sales of the same weekday "
        "or, for longer periods, the same time of year. These periods are the silo's latest and also guided "
        "the fit, so the scores do not show whether joining helped."
    ]


def _forecasts(tests: Mapping[str, _Backtest], context: Context) -> Section:
    charts = []
    for silo, test in tests.items():
        series, dates, sales, (forecast, lower, upper) = test.example()
        days = dates.astype(int)
        marks = [
            Mark("band", days, lower, upper, label="80% interval"),
            Mark("line", days, forecast, label="forecast"),
            Mark("dots", days, sales, colour=INK, label="actual sales"),
        ]
        charts.append(Plot(title=f"{silo}: {series}", marks=marks, x_kind="day", from_zero=True))
    text = (
        f"One series of each silo. Each line is one forecast, made just before it begins, {_ahead(context)}."
    )
    return Section(title="Forecast against actual sales", lead=[text], charts=charts)


def _accuracy(tests: Mapping[str, _Backtest], context: Context) -> Section:
    return Section(
        title="Forecast accuracy",
        columns=["silo", "WAPE", "MAPE", "RMSSE", "R²", "WAPE, top 5%", "coverage"],
        rows=[[name, *(m if np.isfinite(m) else "–" for m in test.scores())] for name, test in tests.items()],
        lead=[
            f"On the latest periods of up to {_MAX_SERIES} series a silo, forecast {_ahead(context)} by a "
            "model that was calibrated on those periods but not trained on them.",
            "Lower is better for three measures of error: WAPE; MAPE, the mean relative error in periods "
            "with sales; and RMSSE, the root mean squared error over that of repeating the previous period. "
            "R² is the share of a series' variation that was foreseen, so higher is better. The top 5% are "
            "each series' best-selling periods. Coverage is the share of sales inside the 80% interval, and "
            "should be near 0.8.",
        ],
    )


def _generalisation(tests: Mapping[str, _Backtest], seed: int) -> Section:
    rows: list[list[str | int | float]] = []
    for name, test in tests.items():
        if bound := rademacher.estimate_bound(test.model.trial, test.training, test.test, seed):
            losses = [bound.training_loss, bound.test_loss, bound.test_loss - bound.training_loss]
            rows.append([name, bound.windows, *losses, bound.complexity, bound.gap, bound.verdict])
    return Section(
        title="Generalisation bound",
        columns=[
            "silo",
            "windows",
            "training loss",
            "test loss",
            "observed gap",
            "Rademacher",
            "bound",
            "verdict",
        ],
        rows=rows,
        lead=[
            "For specialists: how much worse the model could do on new data than in training, so lower is "
            "better. A window is one forecast of one series, and the Rademacher complexity is how well the "
            "model could fit pure noise."
        ],
        paragraphs=[
            "The loss is a window's mean Huber error relative to the series' typical sales, capped at 1. The "
            "bound on the gap is 2 × Rademacher + 3 √(ln(2/δ) / 2n), for a sample of n windows and δ = "
            f"{rademacher.DELTA}.",
            "This is an estimate, not a guarantee. The Rademacher complexity comes from fitting the "
            "model to a few draws of random signs, which underestimates it; the class depends on the "
            "trained weights; and the formula takes windows to be independent, which those of a time series "
            "are not. A bound is vacuous when it allows a loss of 1, and loose if it exceeds the test loss.",
        ],
    )


def released_sections(context: Context, state: State) -> list[Section]:
    schema = FeatureSchema.shared(context.settings).model_copy(update={"columns": ()})
    grid = schema.grid
    # Any year would do: only Easter and the weekdays move.
    first = grid.period(np.array(["2024-01-01"], "datetime64[D]").astype(int))
    days = grid.first_day(first + np.arange(grid.year - 1)).astype(int)
    series = schema.encode(Panel.of_series(grid, days, np.ones(len(days)), {}))
    dates, design = series.calendar, DesignMatrix(series, schema)
    weighted = design.columns[0] * np.asarray(state[PRIOR_MEAN])[: len(design.component)]
    effects = {name: weighted[:, design.component == i].sum(axis=1) for i, name in enumerate(COMPONENTS)}
    cycles = {
        "weekday, with Monday as 1": (effects["week"], dates.weekday),
        "day of the month": (effects["month"], dates.day_of_month if grid.week > 1 else dates.weekday),
        f"{PERIOD_NAMES[grid.frequency]} of the year": (effects["year"], np.arange(grid.year)),
    }
    charts = []
    for label, (effect, position) in cycles.items():
        if position.any():
            means = np.bincount(position, effect - effect.mean()) / np.bincount(position)
            line = Mark("line", np.arange(1, len(means) + 1), 100 * np.expm1(means))
            charts.append(
                Plot(title=f"By {label}", marks=[line], x_kind="whole", y_label="% above typical sales")
            )
    text = (
        "The calendar's effect on the average series, from noised releases alone. A series starts from this "
        "and departs from it as its own history grows. With few series, noise dominates and the lines stay "
        "near zero."
    )
    return [Section(title="The consortium's seasonal profile", lead=[text], charts=charts)]


def sample_section(table: SalesTable, model: SalesModel) -> Section:
    test = _backtest(table, model, seed=0, series=1)
    if test is None:
        return Section(title="Forecasts", paragraphs=["This silo has too few sales to hold any out."])
    series, dates, sales, predictions = test.example()
    rows = list(zip(dates.astype(str).tolist(), sales, *predictions, strict=True))[-_SAMPLE_ROWS:]
    return Section(
        title=f"Forecasts of {series}",
        columns=["date", "actual", "forecast", "lower", "upper"],
        rows=[[date, *(Figure(f"{x:,.1f}") if np.isfinite(x) else "" for x in rest)] for date, *rest in rows],
    )
