"""The sales sections of a job's report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.figure import Figure

from fedkg.reports.section import Section
from fedkg.task.context import Context
from fedkg.task.stage import State
from fedkg.tasks.sales.common.calendar import Array, calendar
from fedkg.tasks.sales.common.seasonal_profile import PARTS
from fedkg.tasks.sales.common.series import Layout
from fedkg.tasks.sales.common.teacher import prior_in
from fedkg.tasks.sales.common.windows import Windows, take
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal import metrics as scores
from fedkg.tasks.sales.personal import rademacher as bound
from fedkg.tasks.sales.personal.model import SalesModel
from fedkg.tasks.sales.personal.splits import Rows, Split

_SERIES_SHOWN = 24
_SILOS_DRAWN = 12
_SAMPLE_ROWS = 7
_PERIOD = {"daily": "day", "weekly": "week", "monthly": "month"}


@dataclass(frozen=True)
class _Backtest:
    """A model's forecasts of the latest periods of some of a silo's series."""

    table: SalesTable
    model: SalesModel
    training: Windows
    test: Windows
    said: Array

    def measures(self) -> list[float]:
        actual, (forecast, lower, upper) = self.test["sales"], self.said
        rows = Rows(self.table, self.model.trial.layout)
        by_series, peaks = [], np.zeros(actual.shape, bool)
        for index in np.unique(self.test["series"]):
            own, series = self.test["series"] == index, rows.series(index)
            history = series.sales[: max(self.test["origin"][own][0] - series.start, 0)]
            pair = actual[own], forecast[own]
            by_series.append([scores.rmsse(*pair, history), scores.r_squared(*pair)])
            peaks[own] = scores.peaks(actual[own])
        return [
            scores.wape(actual, forecast),
            scores.mape(actual, forecast),
            *map(scores.mean, np.array(by_series).T),
            scores.wape(actual[peaks], forecast[peaks]),
            scores.coverage(actual, lower, upper),
        ]

    def example(self) -> tuple[str, Array, Array, Array]:
        """One series' name, dates, sales and (forecast, lower, upper), each date from its latest origin."""
        index = np.bincount(self.test["series"]).argmax()
        own = np.flatnonzero(self.test["series"] == index)[::-1]
        periods = self.test["origin"][own, None] + np.arange(self.said.shape[-1])
        sales = self.test["sales"][own].ravel()
        distinct, first = np.unique(periods, return_index=True)
        clock, days = self.model.trial.layout.clock, self.table.day[self.table.owner == index]
        _, kept, rows = np.intersect1d(distinct, clock.period(days), return_indices=True)
        dates, first = days[rows].astype("datetime64[D]"), first[kept]
        return self.table.series[index], dates, sales[first], self.said[:, own].reshape(3, -1)[:, first]


def _backtest(table: SalesTable, model: SalesModel, seed: int, series: int) -> _Backtest | None:
    split = Split.draw(table, model.trial.layout, seed)
    validated = list(split.latest().origins)
    if not validated:
        return None
    chosen = np.random.default_rng(seed).permutation(validated)[:series].tolist()
    seen = model.trial.look(replace(split, origins={i: split.origins[i] for i in chosen}).windows)
    test = take(seen, seen["origin"] >= split.cutoff)
    return _Backtest(table, model, take(seen, seen["origin"] < split.cutoff), test, model.trial.predict(test))


def silo_sections(context: Context, silos: Mapping[str, tuple[SalesTable, SalesModel]]) -> list[Section]:
    tried = {name: _backtest(*silo, context.seed, _SERIES_SHOWN) for name, silo in silos.items()}
    tests = {name: test for name, test in tried.items() if test is not None}
    return [_forecasts(tests), _accuracy(tests), _generalisation(tests, context.seed)] if tests else []


def _forecasts(tests: Mapping[str, _Backtest]) -> Section:
    drawn = list(tests.items())[:_SILOS_DRAWN]
    rows = -(-len(drawn) // 2)
    figure = Figure(figsize=(10, 2.1 * rows))
    figure.subplots_adjust(0.07, 0.16 / rows, 0.98, 1 - 0.14 / rows, wspace=0.18, hspace=0.45)
    for place, (silo, test) in enumerate(drawn, 1):
        series, dates, sales, (forecast, lower, upper) = test.example()
        axes, shown = figure.add_subplot(rows, 2, place), slice(-56, None)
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
        rows=[
            [name, *(m if np.isfinite(m) else "–" for m in test.measures())] for name, test in tests.items()
        ],
        paragraphs=[
            f"On the latest periods of up to {_SERIES_SHOWN} series a silo. RMSSE and R² are means over "
            "series. The top 5% are each series' best-selling periods, and MAPE leaves out periods "
            "without sales.",
            "These forecasts come from a student that had not learnt from those periods. But they chose "
            "its mix and calibrated its intervals, and the shared track read them, so expect somewhat "
            "larger errors on periods yet to come.",
        ],
    )


def _generalisation(tests: Mapping[str, _Backtest], seed: int) -> Section:
    rows: list[list[str | int | float]] = []
    for name, test in tests.items():
        if found := bound.estimate(test.model.trial, test.training, test.test, seed):
            verdict = (
                "vacuous" if found.vacuous else "loose" if found.gap > found.test_loss else "informative"
            )
            losses = [found.training_loss, found.test_loss, found.test_loss - found.training_loss]
            rows.append([name, found.windows, *losses, found.complexity, found.gap, verdict])
    return Section(
        title="Generalisation bound",
        columns=["silo", "windows", "training loss", "test loss", "observed gap", "Rademacher", "bound", ""],
        rows=rows,
        paragraphs=[
            "The loss is a window's mean Huber error as a share of the series' usual sales, cut at 1. The "
            "bound on the gap is 2 × Rademacher + 3 √(ln(2/δ) / 2n), for a sample of n windows and δ = "
            f"{bound.RISK}.",
            "This is an estimate, not a guarantee. The Rademacher complexity comes from fitting the "
            "student to a few draws of random signs, which can only fall short of the best fit; the class "
            "is drawn around the trained weights; and the formula takes windows to be independent, which "
            "those of a time series are not. A bound is vacuous when it allows a loss of 1, and so says "
            "nothing. It is loose when it is larger than the test loss itself.",
        ],
    )


def released_sections(context: Context, state: State) -> list[Section]:
    clock = Layout.shared(context.settings).clock
    # Any year would do: only Easter and the weekdays move.
    dates = calendar(
        clock, int(clock.period(np.array(["2024-01-01"], "datetime64[D]").astype(int))[0]), clock.year
    )
    prior, done = prior_in(state).mean, 0
    effects = dict.fromkeys(PARTS, np.zeros(clock.year))
    for part, _, columns in dates.terms:
        effects[part] = effects[part] + columns @ prior[done : done + columns.shape[1]]
        done += columns.shape[1]
    cycles = {
        "weekday, from Monday": (effects["week"], dates.weekday),
        "day of the month": (effects["month"], dates.of_month if clock.week > 1 else dates.weekday),
        f"{_PERIOD[clock.frequency]} of the year": (effects["year"], np.arange(clock.year)),
    }
    drawn = {label: cycle for label, cycle in cycles.items() if cycle[1].any()}
    figure = Figure(figsize=(10, 2.6), layout="tight")
    for place, (label, (effect, position)) in enumerate(drawn.items(), 1):
        means = np.bincount(position, effect - effect.mean()) / np.bincount(position)
        axes = figure.add_subplot(1, len(drawn), place, xlabel=label, ylabel="% of usual sales")
        axes.plot(np.arange(1, len(means) + 1), 100 * np.expm1(means))
    text = (
        "How the calendar moves the average series, from noised releases alone. A series starts from this "
        "and departs from it as its own history grows. With few units, noise prevails and the lines stay "
        "near zero."
    )
    return [Section(title="The consortium's seasons", paragraphs=[text], figure=figure)]


def sample(table: SalesTable, model: SalesModel) -> Section:
    test = _backtest(table, model, seed=0, series=1)
    if test is None:
        return Section(title="Forecasts", paragraphs=["This silo has too few sales to hold any out."])
    series, dates, sales, said = test.example()
    rows = zip(dates.astype(str).tolist(), sales.tolist(), *said.tolist(), strict=True)
    return Section(
        title=f"Forecasts of {series}",
        columns=["date", "actual", "forecast", "lower", "upper"],
        rows=[[date, *(f"{x:,.1f}" if np.isfinite(x) else "" for x in rest)] for date, *rest in rows][
            -_SAMPLE_ROWS:
        ],
    )
