"""Histories that mislead a forecaster, each with its right result. All are synthetic."""

from dataclasses import replace

import holidays
import numpy as np
import pandas as pd
import pytest

import fedkg
from fedkg.task.registry import get_task
from fedkg.tasks.sales.common.calendar import TIME_GRIDS, Calendar
from fedkg.tasks.sales.personal.splits import ValidationSplit


def table(dates, sales, **columns):
    """`sales` are [series, dates]. Each further column broadcasts to them."""
    ids = np.array([[f"s{index:03}"] for index in range(len(sales))])
    columns = {"series_id": ids, "date": np.asarray(dates), "sales": sales, **columns}
    return pd.DataFrame({name: np.broadcast_to(each, sales.shape).ravel() for name, each in columns.items()})


def fitted(history, **settings):
    return fedkg.simulate("sales", {"a": history}, method="alone", settings=settings).models["a"]


def error(model, history, future):
    return (
        np.abs(model.forecast(history, future).forecast - future.sales.to_numpy()).sum() / future.sales.sum()
    )


@pytest.fixture(scope="module")
def priced(hold_out):
    """Weekly sales with a season, a price whose elasticity is -2.5, and a discount that is mostly zero."""
    rng, weeks = np.random.default_rng(1), pd.date_range("2022-01-03", periods=130, freq="7D")
    price, discount = rng.choice([1, 1, 0.85, 0.7], (24, 130)), rng.choice([0, 0, 0, 0.1, 0.2], (24, 130))
    season = 1 + 0.3 * np.sin(np.arange(130) / 52.18 * 2 * np.pi)
    sales = rng.poisson(300 * season * price**-2.5 * (1 + 2 * discount)).astype(float)
    history, future = hold_out(table(weeks, sales, price=price, discount=discount, visits=sales + 50), 8)
    return history, future, fitted(history, known_ahead=["price", "discount"])


@pytest.mark.parametrize("factor", [0.004, 3000])
def test_no_columns_unit_changes_a_forecast(priced, factor):
    *frames, model = priced
    scaled = [rows.assign(**{name: rows[name] * factor for name in list(rows)[2:]}) for rows in frames]
    other = fitted(scaled[0], known_ahead=["price", "discount"])
    np.testing.assert_allclose(
        other.forecast(*scaled).forecast / factor, model.forecast(*frames).forecast, rtol=0.01
    )
    base, cut = other.forecast(
        scaled[0], scaled[1].assign(price=factor), total=True, by="all", scenarios={"cut": {"price": "-30%"}}
    ).forecast
    assert cut / base == pytest.approx(0.7**-2.5, rel=0.02)


def test_useless_columns_are_set_aside_and_cost_next_to_nothing(priced):
    history, future, model = priced
    rng, shape = np.random.default_rng(2), (24, 130)
    useless = {
        "noise": rng.normal(size=shape),
        "drift": 100 + rng.normal(size=130).cumsum(),
        "own_drift": rng.normal(size=shape).cumsum(axis=1),
        "begins_late": np.where(np.arange(130) > 100, rng.lognormal(5, 1, shape), np.nan),
        "label": rng.choice(["a", "b", "c"], shape),
    }
    rows = (
        pd.concat([history, future])
        .sort_index()
        .assign(**{name: np.broadcast_to(each, shape).ravel() for name, each in useless.items()})
    )
    past = rows.loc[history.index]
    noisy = fitted(past, known_ahead=["price", "discount", *useless])
    assert sorted(noisy.forecaster.unused_columns) == sorted(useless)
    assert error(noisy, past, rows.loc[future.index]) < 1.01 * error(model, history, future)


@pytest.mark.parametrize("year", [2023, 2024])
def test_a_sharp_yearly_peak_comes_in_its_week_whether_52_or_53_weeks_on(year):
    weeks = pd.date_range("2022-01-07", f"{year}-12-13", freq="7D")
    black_friday = (weeks.month == 11) & (weeks.day >= 23) & (weeks.day < 30)
    holiday = black_friday | ((weeks.month == 5) & (weeks.day < 8))
    mean = np.where(black_friday, 2000, 500) * np.ones((6, 1))
    rows = table(weeks, np.random.default_rng(year).poisson(mean), holiday=holiday)
    history, future = rows[rows.date < f"{year}-11-04"], rows[rows.date >= f"{year}-11-04"]
    said = fitted(history, known_ahead=["holiday"]).forecast(history, future).forecast
    np.testing.assert_allclose(said, mean.ravel()[future.index], rtol=0.12)


def test_last_years_bulk_order_is_no_yearly_peak():
    sales = np.random.default_rng(0).poisson(500, (12, 100))
    sales[0, 51] = 5000
    history = table(pd.date_range("2023-01-02", periods=100, freq="7D"), sales)
    assert fitted(history).forecast(history).forecast.max() < 1000


@pytest.mark.parametrize(("spacing", "periods", "run"), [("D", 365, 7), ("7D", 90, 3)])
def test_launches_stock_outs_and_bulk_orders_leave_demand_as_it_is(spacing, periods, run):
    sales = np.random.default_rng(0).poisson(50, (12, periods))
    sales[0, :-run] = sales[1, : -4 * run] = sales[2, -6 * run : -2 * run] = sales[4, periods // 2 :] = 0
    sales[3, -2] = 5000
    history = table(pd.date_range("2023-01-02", periods=periods, freq=spacing), sales)
    means = fitted(history).forecast(history).forecast.reshape(12, -1).mean(axis=1)
    np.testing.assert_allclose(np.delete(means, 4), 50, rtol=0.12)
    assert means[4] < 1


def test_a_fit_learns_from_every_series_and_keeps_its_trees(tmp_path, hold_out):
    """Items sell half as much after their first eight months, which no single series can foresee."""
    rng, months = np.random.default_rng(0), pd.date_range("2019-01-01", periods=60, freq="MS")
    age = np.arange(60) - rng.integers(0, 50, (400, 1))
    rows = table(months, rng.poisson(np.where(age >= 8, 100, 200)).astype(float))[age.ravel() >= 0]
    history, future = hold_out(rows, 6)
    model = fitted(history)
    model.save(tmp_path / "model")
    assert model.card.metrics["trees_weight"] > 0.5
    assert error(model, history, future) < 0.1
    assert fedkg.load(tmp_path / "model").forecast(history).to_csv() == model.forecast(history).to_csv()


def test_a_countrys_holidays_need_no_column():
    days = pd.date_range("2022-01-01", "2024-09-30")
    holiday = days.isin(pd.to_datetime(list(holidays.DE(years=range(2022, 2025)))))
    history = table(days, np.random.default_rng(0).poisson(np.where(holiday, 50, 100) * np.ones((2, 1))))
    said = fitted(history, holidays=["de"], horizon=7).forecast(history).forecast[:7]
    np.testing.assert_allclose(said, [100, 100, 50, 100, 100, 100, 100], atol=15)


@pytest.mark.parametrize("frequency", ["daily", "weekly"])
def test_last_years_shape_matches_easter_with_easter_and_keeps_the_weekday(frequency):
    grid = TIME_GRIDS[frequency]
    calendar = Calendar(grid, int(grid.period(np.array([18_000]))[0]), 6 * grid.year)
    lags = calendar.matching_periods[2 * grid.year :, 0]
    assert (calendar.easter_week[lags] == calendar.easter_week[2 * grid.year :]).all()
    assert (calendar.weekday[lags] == calendar.weekday[2 * grid.year :]).all()


def test_no_member_reads_sales_from_its_origin_on(priced):
    history, _, model = priced
    task, origin = get_task("sales"), history.date.unique()[90]
    changed = history.assign(sales=history.sales.where(history.date < origin, 7))
    split = ValidationSplit(
        task.read(history), 60, 0, {0: TIME_GRIDS["weekly"].period(np.array([origin], "M8[D]"))}
    )
    features = model.forecaster.features
    later = features.peers.index * np.where(np.arange(122) < 90, 1, 9).astype(np.float32)
    other = replace(model.forecaster, features=replace(features, peers=replace(features.peers, index=later)))
    before, after = model.forecaster.windows(split), other.windows(replace(split, table=task.read(changed)))
    for name in ("tree_inputs", "own_shape", "group_shape", "peak", "intermittent"):
        np.testing.assert_allclose(before[name], after[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_column_that_means_closed_is_kept_even_if_it_only_repeats_the_weekday():
    days = pd.date_range("2024-01-01", periods=140)
    is_open = (days.day_of_week < 6) * 1
    history = table(days, np.random.default_rng(0).poisson(100 * is_open * np.ones((2, 1))), open=is_open)
    monday = pd.DataFrame({"series_id": "s000", "date": ["2024-05-20"], "open": [0]})
    assert fitted(history, known_ahead=["open"]).forecast(history, monday).upper[0] == 0


def test_small_and_large_series_each_get_their_80_percent(hold_out):
    rng, months = np.random.default_rng(0), pd.date_range("2020-01-01", periods=40, freq="MS")
    size = np.repeat([30, 300, 3000], 80)[:, None]
    history, future = hold_out(table(months, size * rng.lognormal(0, 2 / np.sqrt(size), (240, 40))), 3)
    said = fitted(history, horizon=3).forecast(history, future)
    inside = (said.lower <= future.sales.to_numpy()) & (future.sales.to_numpy() <= said.upper)
    np.testing.assert_allclose(inside.reshape(3, -1).mean(axis=1), 0.8, atol=0.07)
