import datetime
import io
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import fedkg
from fedkg.errors import InputError
from fedkg.tasks.sales.personal.metrics import coverage, wape

VALUES = ["forecast", "lower", "upper"]


def checked_forecast(model, history, future):
    result = pd.DataFrame(
        model.forecast(history, future.drop(columns=["sales", "customers"], errors="ignore")).columns()
    )
    assert len(result) == len(future)
    assert np.isfinite(result[VALUES]).all(axis=None)
    assert ((result.lower >= 0) & (result.lower <= result.forecast) & (result.forecast <= result.upper)).all()
    return result


def test_forecasts_follow_weekdays_promotions_closures_and_the_silos_own_column(model, north):
    history, future = north
    result, actual = checked_forecast(model, history, future), future.sales.to_numpy()
    assert wape(actual, result.forecast) < 0.06
    fair = future.event.to_numpy() == "Fair"
    assert wape(actual[fair], result.forecast[fair]) < 0.1
    assert result.upper[future.open.to_numpy() == 0].max() == 0


def test_intervals_cover_about_four_fifths_of_unseen_sales(model, shop, hold_out):
    history, future = hold_out(shop(5, series=10), 14)
    result = checked_forecast(model, history, future)
    assert 0.7 < coverage(future.sales.to_numpy(), result.lower, result.upper) < 0.92


def test_what_came_on_or_after_the_first_wanted_date_is_not_used(model, north):
    history, future = north
    plain = model.forecast(history, future.drop(columns=["sales", "customers"]))
    with_future = model.forecast(pd.concat(north), future)
    np.testing.assert_array_equal(with_future.forecast, plain.forecast)


def test_a_series_is_forecast_alike_whatever_comes_with_it(model, north):
    history, future = north
    alone = checked_forecast(model, history[history.series_id == "s1"], future[future.series_id == "s1"])
    together = checked_forecast(model, history.sample(frac=1, random_state=0), future[::-1])
    np.testing.assert_allclose(alone[VALUES], together[together.series_id == "s1"][VALUES], rtol=1e-5)


def blanked(rows, columns, every):
    return rows.assign(**{name: rows[name].mask(np.arange(len(rows)) % every == 0) for name in columns})


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda rows: rows.sample(frac=0.7, random_state=0), id="missing dates"),
        pytest.param(lambda rows: rows[~rows.date.between("2024-08-01", "2024-09-25")], id="a long gap"),
        pytest.param(lambda rows: rows[rows.date < "2024-09-01"], id="an early end"),
        pytest.param(lambda rows: blanked(rows, ["sales", "customers", "event"], 4), id="blanks"),
        pytest.param(
            lambda rows: rows.assign(sales=rows.sales.mask(rows.index % 25 == 0, -50)), id="returns"
        ),
    ],
)
def test_holes_and_returns_in_the_history_are_not_taken_for_low_demand(model, north, corrupt):
    history, future = north
    assert wape(future.sales.to_numpy(), checked_forecast(model, corrupt(history), future).forecast) < 0.12


def test_a_blank_is_not_a_closed_day(model, north):
    history, future = north
    future = future[future.open == 1].assign(open=np.nan)
    assert checked_forecast(model, history, future).forecast.min() > 50
    assert checked_forecast(model, history.assign(open=np.nan), future).forecast.min() > 50


def test_a_series_that_never_closed_is_closed_as_the_others_are(model, north):
    history, future = north
    assert checked_forecast(model, history[history.open == 1], future.assign(open=0)).upper.max() == 0


def test_an_intermittent_series_gets_about_its_mean(model, north):
    history, future = north
    sales = np.random.default_rng(0).poisson(0.4, len(history)) * history.open
    result = checked_forecast(model, history.assign(sales=sales), future)
    assert result.forecast.mean() == pytest.approx(sales.mean(), rel=0.35)


def test_an_all_zero_series_gets_zero(model, north):
    assert checked_forecast(model, north[0].assign(sales=0), north[1]).upper.max() == 0


@pytest.mark.parametrize("days", [1, 3, 10])
def test_a_short_series_keeps_its_level(model, north, days):
    history, future = north
    result = checked_forecast(model, history[history.open == 1].groupby("series_id").tail(days), future)
    assert result.forecast.sum() == pytest.approx(future.sales.sum(), rel=0.4)


def test_a_new_series_gets_the_silos_typical_sales_and_a_wide_interval(model, north):
    history, future = north
    future = future[(future.series_id == "s1") & (future.open == 1)].assign(series_id="007")
    result = checked_forecast(model, history, future)
    assert set(result.series_id) == {"007"}
    assert result.forecast.mean() == pytest.approx(history.sales.mean(), rel=0.35)
    assert (result.upper > 3 * result.lower).all()
    np.testing.assert_array_equal(result[VALUES], checked_forecast(model, None, future)[VALUES])
    ancient = history[:30].assign(series_id="007", date=history.date[:30] - pd.Timedelta(days=4000))
    np.testing.assert_array_equal(result[VALUES], checked_forecast(model, ancient, future)[VALUES])


def test_intervals_widen_past_the_horizon(model, north):
    history, future = north
    far = future.assign(date=future.date + pd.Timedelta(weeks=10))
    near, later = (
        checked_forecast(model, history, rows).eval("upper - lower").mean() for rows in (future, far)
    )
    assert later > 1.5 * near


@pytest.mark.parametrize(("spacing", "year", "years"), [("W-FRI", 52.18, 4), ("MS", 12, 6), ("ME", 12, 6)])
def test_weekly_and_monthly_seasons_are_learnt(hold_out, spacing, year, years):
    dates = pd.date_range("2018-01-01", periods=int(year * years), freq=spacing)
    mean = 1000 + 400 * np.sin(2 * np.pi * np.arange(len(dates)) / year)
    rows = pd.DataFrame({"series_id": "a", "date": dates, "sales": np.random.default_rng(0).poisson(mean)})
    history, future = hold_out(rows, 6)
    model = fedkg.simulate("sales", {"only": history}, method="alone").models["only"]
    assert wape(future.sales.to_numpy(), checked_forecast(model, history, future).forecast) < 0.07


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda past, future: (past, future.drop(columns="event")), "known-ahead column 'event'"),
        (
            lambda past, future: (past.drop(columns="customers"), future),
            "history lacks the column 'customers'",
        ),
        (lambda past, future: (pd.concat([past, past[:1]]), future), "s0.*duplicate.*2024-05-24"),
        (lambda past, future: (past, pd.concat([future, future[:1]])), "s0.*duplicate.*2024-10-07"),
        (lambda past, future: (past, future.assign(promo="lots")), "promo.*lots|lots.*promo"),
        (
            lambda past, future: (
                past,
                pd.concat([future, future[:1].assign(date=pd.Timestamp("2042-01-01"))]),
            ),
            "'s0' span over 3 years",
        ),
    ],
)
def test_bad_input_is_refused_by_name(model, north, corrupt, cause):
    with pytest.raises(InputError, match=cause):
        model.forecast(*corrupt(*north))


def test_a_moved_model_gives_the_same_from_polars_and_from_the_command_line_without_torch(
    model, north, sales_out, tmp_path
):
    folder = shutil.copytree(sales_out / "models/north", tmp_path / "moved")
    history, future = tmp_path / "history.csv", tmp_path / "future.csv"
    north[0].to_csv(history, index=False)
    north[1].drop(columns=["sales", "customers"]).to_csv(future, index=False)
    expected = checked_forecast(model, *north)
    frames = (pl.read_csv(path) for path in (history, future))
    np.testing.assert_array_equal(
        pl.DataFrame(fedkg.load(folder).forecast(*frames).columns())["upper"], expected.upper
    )
    command = [
        "-X",
        "importtime",
        "-m",
        "fedkg_cli",
        "forecast",
        folder,
        "--history",
        history,
        "--future",
        future,
    ]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True, timeout=60)
    printed = pd.read_csv(io.StringIO(done.stdout))
    assert list(printed) == ["series_id", "date", *VALUES]
    assert printed.date[0] == "2024-10-07"
    np.testing.assert_allclose(printed[VALUES], expected[VALUES], rtol=1e-6)
    assert " torch" not in done.stderr


@pytest.mark.parametrize("name", ["sales.json", "sales.safetensors"])
def test_a_damaged_model_is_refused(sales_run, sales_out, tmp_path, name):
    file = shutil.copytree(sales_out / "models/north", tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=name):
        fedkg.load(file.parent)
    file.unlink()
    with pytest.raises(InputError, match=name):
        fedkg.load(file.parent)


def test_a_saved_model_loads_with_its_card_and_forecasts_the_same(model, north, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("m")
    loaded = fedkg.load("m")
    assert isinstance(loaded, fedkg.SalesModel)
    assert loaded.card == model.card
    assert loaded.forecast(*north).to_csv() == model.forecast(*north).to_csv()


def test_a_forecast_converts_to_frames_with_dates_and_to_csv_with_dates_as_given(model, north):
    history, future = (rows.assign(date=rows.date.dt.strftime("%d.%m.%Y")) for rows in north)
    result = model.forecast(history, future)
    names = ["series_id", "date", *VALUES]
    assert list(result.columns()) == list(result.to_pandas()) == result.to_polars().columns == names
    assert result.to_pandas().date.tolist() == north[1].date.tolist()
    assert result.to_polars()["date"][0] == datetime.date(2024, 10, 7)
    assert result.to_csv().splitlines()[1].startswith("s0,07.10.2024,")
    assert repr(result) == f"<Forecast: 42 rows of {', '.join(names)}>"


def test_an_empty_forecast_keeps_its_columns_and_their_types(sales_run, model, north):
    table = sales_run.tables["north"]
    empty, full = model.forecast_tables(table, table.only("unknown")), model.forecast(*north)
    assert empty.to_csv() == "series_id,date,forecast,lower,upper\n"
    assert empty.to_polars().schema == full.to_polars().schema
    assert empty.to_pandas().dtypes[1:].equals(full.to_pandas().dtypes[1:])
    assert "0 rows" in repr(empty)
