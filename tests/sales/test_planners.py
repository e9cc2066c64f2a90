"""Horizons, quantiles, totals, scenarios and backtests, from Python, the command line and HTTP."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fedkg
from fedkg.errors import InputError
from fedkg.tasks.sales import serving
from fedkg.tasks.sales.personal.metrics import coverage, wape
from fedkg.tasks.sales.personal.uncertainty import Correlations


def test_a_horizon_needs_no_future_table(model, north, caplog):
    history, future = north
    result = model.forecast(history, horizon=14)
    assert result.to_pandas().date.tolist() == future.date.tolist()
    assert result.forecast.sum() == pytest.approx(future.sales.sum(), rel=0.15)
    assert "no future rows give" in caplog.text and "promo" in caplog.text
    assert model.forecast(history).to_csv() == result.to_csv()


def test_a_horizon_takes_the_plans_that_the_history_holds(model, north, caplog):
    history, future = north
    planned = pd.concat([history, future.assign(sales=np.nan, customers=np.nan)])
    np.testing.assert_array_equal(model.forecast(planned).forecast, model.forecast(history, future).forecast)
    assert "no future rows" not in caplog.text


@pytest.mark.parametrize(
    ("spacing", "first"), [("MS", "2025-01-01"), ("ME", "2025-01-31"), ("W-FRI", "2025-01-03")]
)
def test_a_horizon_keeps_the_day_that_stands_for_a_period_and_the_recent_price(spacing, first):
    dates = pd.date_range(end="2024-12-31", periods=30, freq=spacing)
    price = np.where(np.arange(30) < 15, 2.0, 4.0)
    history = pd.DataFrame({"series_id": "a", "date": dates, "sales": 400 / price, "price": price})
    run = fedkg.simulate(
        "sales", {"a": history}, method="alone", settings={"known_ahead": ["price"], "horizon": 3}
    )
    future = run.models["a"].following_rows(run.tables["a"], None)
    assert future.day.astype("M8[D]").tolist() == pd.date_range(first, periods=3, freq=spacing).date.tolist()
    assert future.numbers["price"].tolist() == [4, 4, 4]


def test_quantiles_rise_with_their_level_and_hold_their_share_of_sales(model, shop, hold_out):
    # Of the sizes that the model was calibrated on: larger series have less noise for their size.
    shops = [
        shop(seed).assign(series_id=lambda rows, n=seed: str(n) + rows.series_id) for seed in range(10, 30)
    ]
    history, future = hold_out(pd.concat(shops), 14)
    result = model.forecast(history, future, quantiles=[0.95, 0.001, 0.1, 0.5, 0.9, 0.9999])
    assert list(result.columns())[5:] == ["q0.001", "q0.1", "q0.5", "q0.9", "q0.95", "q0.9999"]
    assert (np.diff(list(result.quantiles.values()), axis=0) >= 0).all()
    np.testing.assert_array_equal(
        [result.quantiles[0.1], result.quantiles[0.9]], [result.lower, result.upper]
    )
    assert 0.88 < np.mean(future.sales.to_numpy() <= result.quantiles[0.95]) < 0.995


def test_totals_add_up_and_have_intervals_of_their_own(model, shop, hold_out):
    history, future = hold_out(shop(6, series=40).assign(aisle=lambda rows: "n" + rows.series_id.str[-1]), 14)
    rows, totals = (model.forecast(history, future, total=total).to_pandas() for total in (False, True))
    sums = rows.groupby("series_id")[["forecast", "lower", "upper"]].sum()
    np.testing.assert_allclose(totals.forecast, sums.forecast, rtol=1e-5)
    assert ((totals.upper - totals.lower).to_numpy() < 0.8 * (sums.upper - sums.lower).to_numpy()).all()
    assert (
        0.6 < coverage(future.groupby("series_id").sales.sum().to_numpy(), totals.lower, totals.upper) < 0.99
    )
    assert set(zip(totals.date, totals.last_date, strict=True)) == {(future.date.min(), future.date.max())}
    by_aisle = model.forecast(history, future.drop(columns="aisle"), by="Aisle").to_pandas()
    expected = rows.groupby(["n" + rows.series_id.str[-1], "date"]).forecast.sum()
    assert list(zip(by_aisle.aisle, by_aisle.date, strict=True)) == expected.index.tolist()
    np.testing.assert_allclose(by_aisle.forecast, expected, rtol=1e-5)


def test_correlations_are_recovered_and_give_the_deviation_of_a_total():
    rng = np.random.default_rng(0)
    shapes = {(300, 8, 10): 0.4, (300, 8, 1): 0.3, (300, 1, 10): 0.2, (300, 1, 1): 0.1}
    errors = sum(rng.normal(0, variance**0.5, shape) for shape, variance in shapes.items())
    origins, series = np.divmod(np.arange(2400), 8)
    found = Correlations.fit(errors.reshape(2400, 10), series, origins, np.zeros(2400, int))
    assert list(found.model_dump().values()) == pytest.approx([0.4, 0.3, 0.1], abs=0.04)
    [width] = found.of_totals(np.ones(80), np.zeros(80, int), *np.divmod(np.arange(80), 10))
    assert width == pytest.approx(errors.sum(axis=(1, 2)).std(), rel=0.08)


def test_a_scenario_stands_beside_the_base_and_equals_a_future_written_so(model, north):
    history, future = north
    both = model.forecast(history, future, scenarios={"fair": {"Promo": 1, "event": "Fair"}}).to_pandas()
    assert both.scenario.tolist() == ["base", "fair"] * len(future)
    for name, rows in {"base": future, "fair": future.assign(promo=1, event="Fair")}.items():
        np.testing.assert_array_equal(both[both.scenario == name].upper, model.forecast(history, rows).upper)


def test_a_backtest_scores_what_forecasts_would_have_said(model, north, caplog):
    history, future = north
    scores = model.backtest(pd.concat(north), origins=1)
    said, actual = model.forecast(history, future), future.sales.to_numpy()
    last_week = np.tile(history.sales.to_numpy().reshape(3, -1)[:, -7:], 2).ravel()
    assert scores.method.tolist() == ["model", "naive", "seasonal naive", "last year"]
    assert scores.wape[[0, 2]] == pytest.approx([wape(actual, said.forecast), wape(actual, last_week)])
    assert scores.bias[0] == pytest.approx(said.forecast.sum() / actual.sum() - 1, abs=1e-5)
    assert scores.coverage[0] == coverage(actual, said.lower, said.upper)
    assert scores.rmsse[0] < scores.rmsse[2]
    assert (scores.rows, scores.origins) == (42, ("2024-10-07",))
    model.backtest(history)
    assert "trained on" not in caplog.text
    assert len(model.backtest(history, origins=5).origins) == 5 and "trained on" in caplog.text


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda model, past, future: model.forecast(past, future, horizon=3), "not both"),
        (lambda model, past, future: model.forecast(None), "future rows, or a history"),
        (lambda model, past, future: model.forecast(past, horizon=0), "from 1 to 1092 days"),
        (lambda model, past, future: model.forecast(past, horizon=10**9), "from 1 to 1092 days"),
        (lambda model, past, future: model.forecast(past, quantiles=[95]), "between 0 and 1.*95"),
        (lambda model, past, future: model.forecast(past, quantiles=[np.nan]), "between 0 and 1"),
        (lambda model, past, future: model.forecast(past, by="aisle"), "no column 'aisle'"),
        (lambda model, past, future: model.forecast(past, scenarios={"a": {"customers": 1}}), "'customers'"),
        (
            lambda model, past, future: model.forecast(past, scenarios={"a": {"promo": "inf"}}),
            "takes a number",
        ),
        (
            lambda model, past, future: model.forecast(past, scenarios={"a": {"promo": "+5%"}}),
            "no future values",
        ),
        (lambda model, past, future: model.forecast(past, scenarios={"base": {}}), "another name"),
        (lambda model, past, future: model.backtest(past, origins=50), "too few for 50"),
        (lambda model, past, future: model.backtest(past, origins=0), "from 1 to 100"),
    ],
)
def test_a_bad_question_is_refused_by_name(model, north, ask, cause):
    with pytest.raises(InputError, match=cause):
        ask(model, *north)


def test_the_command_line_and_http_answer_as_python_does(sales_run, model, north, sales_out, tmp_path):
    north[0].to_csv(tmp_path / "history.csv", index=False)

    def command(verb, *options):
        words = [verb, sales_out / "models/north", "--history", tmp_path / "history.csv", *options]
        done = subprocess.run(
            [sys.executable, "-m", "fedkg_cli", *words], capture_output=True, text=True, check=True
        )
        return pd.read_csv(io.StringIO(done.stdout))

    def post(**body):
        return serving.answer(model, sales_run.tables["north"], serving.Request.parse(body))

    question = {
        "horizon": 5,
        "quantiles": [0.95],
        "total": True,
        "by": "all",
        "scenarios": {"on": {"promo": 1}},
    }
    expected, rows = model.forecast(north[0], **question), post(**question).forecasts
    printed = command(
        "forecast", "--horizon=5", "--quantiles=0.95", "--total", "--by=all", "--scenario=on:promo=1"
    )
    assert list(printed) == [
        "series_id",
        "date",
        "last_date",
        "scenario",
        "forecast",
        "lower",
        "upper",
        "q0.95",
    ]
    assert [(row.label, row.scenario) for row in rows] == [("all", "base"), ("all", "on")]
    for said in printed["q0.95"], [row.quantiles["0.95"] for row in rows]:
        np.testing.assert_allclose(said, expected.quantiles[0.95], rtol=1e-6)
    scores, sent = model.backtest(north[0], horizon=7), post(backtest=True, horizon=7).backtest
    for said in command("backtest", "--horizon=7").wape, [row.wape for row in sent]:
        np.testing.assert_allclose(said, scores.wape, atol=1e-4)
    assert sent[1].coverage is None
    assert len(post(series_id="s1", horizon=3).forecasts) == 3


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"horizon": 3}, "give a series_id"),
        ({"by": "all", "history": []}, "need a series_id"),
        ({"series_id": "unheard of", "horizon": 3}, "no sales"),
        ({"series_id": "s1", "backtest": True, "total": True}, "a backtest takes only"),
        (
            {"by": "series_id", "horizon": 1000, "quantiles": [0.5], "scenarios": {"a": {"x": 1}}},
            "changes 'x'",
        ),
    ],
)
def test_a_bad_request_is_refused_by_name(sales_run, model, body, cause):
    with pytest.raises(InputError, match=cause):
        serving.answer(model, sales_run.tables["north"], serving.Request.parse(body))
