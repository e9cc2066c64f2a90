"""Ordinary slips in a forecast's tables give the right answer or a message."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import fedkg
from fedkg.errors import InputError
from fedkg_cli.main import make_app

DAYS = pd.date_range("2024-09-02", "2024-12-29")
LEVELS = {"0042": 500, "Tea Ltd.": 50, "7": 5, "8": 5}


def rows(series, dates, **columns):
    return pd.DataFrame({"series_id": series, "date": dates, **columns})


def trained(history, **arguments):
    return fedkg.simulate("sales", {"a": history}, method="alone", **arguments).models["a"]


@pytest.fixture(scope="module")
def history():
    draw = np.random.default_rng(0)
    return pd.concat(rows(name, DAYS, sales=draw.poisson(level, len(DAYS))) for name, level in LEVELS.items())


@pytest.fixture(scope="module")
def daily(history):
    return trained(history, settings={"horizon": 7})


@pytest.mark.parametrize(("asked", "level"), [("42", 500), ("42.0", 500), ("TEA LTD", 50)])
def test_an_id_that_was_changed_finds_its_history(daily, history, caplog, asked, level):
    result = daily.forecast(history, rows(asked, ["2024-12-31"]))
    assert result.forecast[0] == pytest.approx(level, rel=0.15)
    assert (list(result.series_id), result.without_history) == ([asked], ())
    assert "was taken to be" in caplog.text


def test_an_id_that_could_be_either_of_two_has_no_history(daily, history, caplog):
    both = pd.concat([history, history[history.series_id == "8"].assign(series_id="042")])
    assert daily.forecast(both, rows(["42", "7"], "2024-12-31")).without_history == ("42",)
    assert "1 of 2 series had no history: '42'" in caplog.text


def test_a_future_that_repeats_the_history_is_forecast_from_its_end(daily, history, caplog):
    result = daily.forecast(history, rows("0042", pd.date_range(DAYS[0], "2025-01-03")))
    assert list(result.forecast) == list(daily.forecast(history, rows("0042", result.date)).forecast)
    assert len(result.forecast) == 5 and result.forecast == pytest.approx(500, rel=0.1)
    assert "119 future rows repeat the history's dates" in caplog.text


def test_coarser_periods_than_the_models_are_named(daily, history, caplog):
    with pytest.raises(InputError, match="future rows are months, but the model is for daily"):
        daily.forecast(history, rows("0042", ["2025-01", "2025-02"]))
    daily.forecast(history, rows("0042", ["2025-01-01", "2025-02-01"]))
    assert "look monthly, but each forecast is for one day" in caplog.text
    weeks = history.groupby(["series_id", pd.Grouper(key="date", freq="W")]).sales.sum().reset_index()
    with pytest.raises(InputError, match="weekly sales, but the model is for daily"):
        daily.forecast(weeks, rows("0042", ["2024-12-30"]))


def test_a_single_series_needs_no_ids(daily, history):
    past = history[history.series_id == "0042"].set_axis(["series_id", "ds", "y"], axis=1)[["ds", "y"]]
    future = pd.DataFrame({"ds": ["2024-12-30"]})
    assert daily.forecast(past, future).forecast == pytest.approx(500, rel=0.1)
    with pytest.raises(InputError, match="no column series_id"):
        daily.forecast(history, future)


def test_the_command_always_counts_the_series_with_no_history(daily, history, tmp_path):
    daily.save(tmp_path / "model")
    history.to_csv(past := tmp_path / "past.csv", index=False)
    rows("7", ["2024-12-30"]).to_csv(future := tmp_path / "future.csv", index=False)
    command = ["forecast", tmp_path / "model", "--history", past, "--future", future]
    assert "0 of 1 series had no history" in CliRunner().invoke(make_app(), list(map(str, command))).stderr


def test_a_known_ahead_column_that_no_silo_has_is_refused(history):
    with pytest.raises(InputError, match=r"no silo has the known-ahead column 'promotion'.*: promo"):
        trained(history.assign(promo=1), settings={"known_ahead": ["promotion"]})


def test_a_till_export_is_forecast_with_its_zeros_also_by_the_saved_model(tmp_path):
    days, draw = pd.date_range("2024-01-01", periods=364), np.random.default_rng(0)
    sold = (
        rows(f"s{at}", days, sales=6 * (draw.random(364) < 0.25) * (days.day_of_week < 5)) for at in range(6)
    )
    whole = pd.concat(sold)
    till = whole[whole.sales > 0]
    with pytest.raises(InputError, match="--missing zero"):
        trained(till)
    trained(till, options=fedkg.ReadOptions(missing="zero")).save(tmp_path / "model")
    future = pd.concat(rows(f"s{at}", pd.date_range("2024-12-30", periods=28)) for at in range(6))
    result = fedkg.load(tmp_path / "model").forecast(till, future).to_pandas()
    with_zeros = trained(whole).forecast(whole, future).forecast
    assert result.forecast.sum() == pytest.approx(with_zeros.sum(), rel=0.03)
    assert 20 < result.forecast.sum() / 6 < 40
    assert result.forecast[result.date.dt.day_of_week > 4].mean() < 0.25


@pytest.mark.parametrize(("spacing", "year"), [("QS", 4), ("28D", 13.04)])
def test_quarters_and_four_week_periods_are_trained_saved_and_forecast(tmp_path, spacing, year):
    dates, draw = pd.date_range("2018-01-01", periods=int(year * 7), freq=spacing), np.random.default_rng(0)
    mean = 1000 + 400 * np.sin(2 * np.pi * np.arange(len(dates)) / year)
    silos = {name: pd.concat(rows(s, dates, sales=draw.poisson(mean))[:-4] for s in "xyz") for name in "ab"}
    run = fedkg.simulate("sales", silos, tmp_path, settings={"rounds": 1, "steps": 1})
    run.report(tmp_path / "report.html")
    result = fedkg.load(tmp_path / "models/a").forecast(silos["a"], rows("x", dates[-4:]))
    # With six series the shared model is mostly noise, so accuracy is asked only of a model without it.
    assert ((result.lower < result.forecast) & (result.forecast < result.upper)).all()
    alone = trained(silos["a"]).forecast(silos["a"], rows("x", dates[-4:]))
    assert alone.forecast == pytest.approx(mean[-4:], rel=0.15)
