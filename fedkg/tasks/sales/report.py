"""The sales sections of a job's report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.figure import Figure

from fedkg.reports.section import Section
from fedkg.task.context import Context
from fedkg.task.stage import State
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.seasonal_profile import COMPONENTS, DesignMatrix
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.common.windows import Windows, select
from fedkg.tasks.sales.config import PERIOD_NAMES, PRIOR_MEAN
from fedkg.tasks.sales.data.missing import for_personal_use
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal import metrics, rademacher
from fedkg.tasks.sales.personal.model import SalesModel
from fedkg.tasks.sales.personal.splits import SeriesLoader, ValidationSplit

_MAX_SERIES, _MAX_PLOTS, _SAMPLE_ROWS = 24, 12, 7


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
        loader = SeriesLoader(self.table, self.model.trial.schema)
        by_series, peaks = [], np.zeros(actual.shape, bool)
        for index in np.unique(self.test["series"]):
            own, series = self.test["series"] == index, loader.series(index)
            history = series.sales[: max(self.test["origin"][own][0] - series.calendar.start, 0)]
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
        """One series' name, dates, sales and (forecast, lower, upper), each date from its latest origin."""
        index = np.bincount(self.test["series"]).argmax()
        own = np.flatnonzero(self.test["series"] == index)[::-1]
        periods = self.test["origin"][own, None] + np.arange(self.predictions.shape[-1])
        sales = self.test["sales"][own].ravel()
        distinct, first = np.unique(periods, return_index=True)
        grid, days = self.model.trial.schema.grid, self.table.day[self.table.owner == index]
        _, kept, rows = np.intersect1d(distinct, grid.period(days), return_indices=True)
        dates, first = days[rows].astype("datetime64[D]"), first[kept]
        predictions = self.predictions[:, own].reshape(3, -1)[:, first]
        return self.table.series[index], dates, sales[first], predictions


def _backtest(table: SalesTable, model: SalesModel, seed: int, series: int) -> _Backtest | None:
    table = for_personal_use(table)
    split = ValidationSplit.sample(table, model.trial.schema, seed)
    validated = list(split.held_out().origins)
    if not validated:
        return None
    chosen = np.random.default_rng(seed).permutation(validated)[:series].tolist()
    windows = model.trial.windows(replace(split, origins={i: split.origins[i] for i in chosen}).windows)
    held_out = windows["origin"] >= split.cutoff
    test = select(windows, held_out)
    return _Backtest(table, model, select(windows, ~held_out), test, model.trial.predict(test))


def silo_sections(context: Context, silos: Mapping[str, tuple[SalesTable, SalesModel]]) -> list[Section]:
    backtests = {name: _backtest(*silo, context.seed, _MAX_SERIES) for name, silo in silos.items()}
    tests = {name: test for name, test in backtests.items() if test is not None}
    return [_forecasts(tests), _accuracy(tests), _generalisation(tests, context.seed)] if tests else []


def _forecasts(tests: Mapping[str, _Backtest]) -> Section:
    plotted = list(tests.items())[:_MAX_PLOTS]
    rows = -(-len(plotted) // 2)
    figure = Figure(figsize=(10, 2.1 * rows))
    figure.subplots_adjust(0.07, 0.16 / rows, 0.98, 1 - 0.14 / rows, wspace=0.18, hspace=0.45)
    for number, (silo, test) in enumerate(plotted, 1):
        series, dates, sales, (forecast, lower, upper) = test.example()
        axes, shown = figure.add_subplot(rows, 2, number), slice(-56, None)
        x = np.arange(len(dates))[shown]
        axes.fill_between(x, lower[shown], upper[shown], alpha=0.25, linewidth=0)
        axes.plot(x, forecast[shown], linewidth=1.2)
        axes.plot(x, sales[shown], "k.", markersize=4)
        ticks = x[len(x) // 8 :: len(x) // 4 + 1]
        axes.set_xticks(ticks, dates[ticks].astype(str))
        axes.set_title(f"{silo}: {series[:40]}", fontsize=9, parse_math=False)
        axes.tick_params(labelsize=8)
    text = "One series of each silo: actual sales (dots), the forecast (line) and its 80% interval (band)."
    return Section(title="Forecast against actual sales", paragraphs=[text], figure=figure)


def _accuracy(tests: Mapping[str, _Backtest]) -> Section:
    return Section(
        title="Forecast accuracy",
        columns=["silo", "WAPE", "MAPE", "RMSSE", "R²", "WAPE, top 5%", "coverage"],
        rows=[[name, *(m if np.isfinite(m) else "–" for m in test.scores())] for name, test in tests.items()],
        paragraphs=[
            f"On the latest periods of up to {_MAX_SERIES} series a silo. RMSSE and R² are means over "
            "series. The top 5% are each series' best-selling periods, and MAPE leaves out periods "
            "without sales.",
            "These forecasts come from a student that was not trained on those periods. They were used for "
            "its calibration and by the shared track, so expect somewhat larger errors in future.",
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
        columns=["silo", "windows", "training loss", "test loss", "observed gap", "Rademacher", "bound", ""],
        rows=rows,
        paragraphs=[
            "The loss is a window's mean Huber error relative to the series' typical sales, capped at 1. The "
            "bound on the gap is 2 × Rademacher + 3 √(ln(2/δ) / 2n), for a sample of n windows and δ = "
            f"{rademacher.DELTA}.",
            "This is an estimate, not a guarantee. The Rademacher complexity comes from fitting the "
            "student to a few draws of random signs, which underestimates it; the class depends on the "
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
    series = schema.series(days, np.ones(len(days)), {})
    dates, design = series.calendar, DesignMatrix(series, schema)
    weighted = design.columns * np.asarray(state[PRIOR_MEAN])[: len(design.component)]
    effects = {name: weighted[:, design.component == i].sum(axis=1) for i, name in enumerate(COMPONENTS)}
    cycles = {
        "weekday, from Monday": (effects["week"], dates.weekday),
        "day of the month": (effects["month"], dates.day_of_month if grid.week > 1 else dates.weekday),
        f"{PERIOD_NAMES[grid.frequency]} of the year": (effects["year"], np.arange(grid.year)),
    }
    plotted = {label: cycle for label, cycle in cycles.items() if cycle[1].any()}
    figure = Figure(figsize=(10, 2.6), layout="tight")
    for number, (label, (effect, position)) in enumerate(plotted.items(), 1):
        means = np.bincount(position, effect - effect.mean()) / np.bincount(position)
        axes = figure.add_subplot(1, len(plotted), number, xlabel=label, ylabel="% of typical sales")
        axes.plot(np.arange(1, len(means) + 1), 100 * np.expm1(means))
    text = (
        "The calendar's effect on the average series, from noised releases alone. A series starts from this "
        "and departs from it as its own history grows. With few units, noise dominates and the lines stay "
        "near zero."
    )
    return [Section(title="The consortium's seasonal profile", paragraphs=[text], figure=figure)]


def sample_section(table: SalesTable, model: SalesModel) -> Section:
    test = _backtest(table, model, seed=0, series=1)
    if test is None:
        return Section(title="Forecasts", paragraphs=["This silo has too few sales to hold any out."])
    series, dates, sales, predictions = test.example()
    rows = list(zip(dates.astype(str).tolist(), sales, *predictions, strict=True))[-_SAMPLE_ROWS:]
    return Section(
        title=f"Forecasts of {series}",
        columns=["date", "actual", "forecast", "lower", "upper"],
        rows=[[date, *(f"{x:,.1f}" if np.isfinite(x) else "" for x in rest)] for date, *rest in rows],
    )
