import numpy as np
import pandas as pd
import pytest

from fedkg import simulate

WEEK = np.array([0.8, 0.8, 0.9, 1.0, 1.2, 1.5, 1.0])
QUICK = {"horizon": 14, "known_ahead": ["promo", "open", "event"], "rounds": 2, "steps": 2}


def make_shop(seed, series=3, days=150, end="2024-10-20"):
    """Synthetic daily sales with weekdays, promotions, an event, closed days, and `customers` that leak."""
    rng, dates = np.random.default_rng(seed), pd.date_range(end=end, periods=days)
    frames = []
    for index in range(series):
        promo, is_open, fair = rng.random(days) < 0.3, rng.random(days) > 0.08, rng.random(days) < 0.1
        mean = 200 * (index + 1) * WEEK[dates.day_of_week] * (1 + 0.5 * promo) * (1 + 0.4 * fair) * is_open
        sales = rng.poisson(mean).astype(float)
        columns = {"series_id": f"s{index}", "date": dates, "sales": sales, "promo": promo.astype(float)}
        columns |= {
            "open": is_open.astype(float),
            "event": np.where(fair, "Fair", ""),
            "customers": sales // 2,
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def cut(rows, periods):
    """History, and the last periods to forecast from it."""
    first = np.sort(rows.date.unique())[-periods]
    return rows[rows.date < first], rows[rows.date >= first]


@pytest.fixture(scope="session")
def shop():
    return make_shop


@pytest.fixture(scope="session")
def hold_out():
    return cut


@pytest.fixture(scope="session")
def quick():
    return QUICK


@pytest.fixture(scope="session")
def north():
    return cut(make_shop(0), 14)


@pytest.fixture(scope="session")
def sales_out(tmp_path_factory):
    return tmp_path_factory.mktemp("sales")


@pytest.fixture(scope="session")
def sales_run(north, sales_out):
    """A private job. Only `north` has the event and the customers."""
    south = make_shop(1, series=1, days=60).drop(columns=["event", "customers"])
    return simulate("sales", {"north": north[0], "south": south}, sales_out, settings=QUICK)


@pytest.fixture(scope="session")
def model(sales_run):
    return sales_run.models["north"]
