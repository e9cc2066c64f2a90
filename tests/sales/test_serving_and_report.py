import numpy as np
import pytest

from fedkg.errors import InputError
from fedkg.reports.page import render
from fedkg.tasks.sales import report, serving
from fedkg.tasks.sales.personal import metrics
from fedkg.tasks.sales.personal.rademacher import Bound
from fedkg.tasks.sales.personal.splits import naive_forecast


def as_json(rows, *own):
    further = rows.drop(columns=["series_id", "date", "sales"]).to_dict("records")
    return [
        {"date": str(row.date.date()), "columns": columns} | {name: getattr(row, name) for name in own}
        for row, columns in zip(rows.itertuples(), further, strict=True)
    ]


@pytest.fixture
def post(sales_run, model):
    def answer(**body):
        return serving.answer(
            model, sales_run.tables["north"], serving.Request.parse({"series_id": "s1"} | body)
        )

    return answer


def test_a_request_names_a_known_series_or_carries_its_history(post, model, north):
    history, future = (rows[rows.series_id == "s1"] for rows in north)
    named = post(future=as_json(future))
    carried = post(future=as_json(future)[::-1], history=as_json(history, "sales"))
    assert named == carried
    assert named.history_rows == len(history)
    assert [each.forecast for each in named.forecasts] == model.forecast(history, future).forecast.tolist()


@pytest.mark.parametrize("body", [{"series_id": "unheard of"}, {"history": []}])
def test_a_series_with_no_history_gets_an_answer(post, body):
    response = post(
        future=[{"date": "2024-10-07", "columns": {"Promo": True, "open": 1, "event": None}}], **body
    )
    assert response.history_rows == 0
    assert response.forecasts[0].forecast > 0


@pytest.mark.parametrize(
    ("columns", "repeats", "cause"),
    [
        ({"promo": 1, "open": 1}, 1, "known-ahead column 'event'"),
        ({"promo": "lots", "open": 1, "event": ""}, 1, "'promo' holds numbers, not 'lots'"),
        ({"promo": float("nan"), "open": 1, "event": ""}, 1, "finite"),
        ({"promo": 1, "open": 1, "event": ""}, 2, "'s1' has a duplicate daily row for 2024-10-07"),
    ],
)
def test_a_bad_request_is_refused_by_name(post, columns, repeats, cause):
    with pytest.raises(InputError, match=cause):
        post(future=[{"date": "2024-10-07", "columns": columns}] * repeats)


def test_the_report_scores_each_silo_and_calls_its_bound_an_estimate(sales_run):
    silos = {name: (sales_run.tables[name], model) for name, model in sales_run.models.items()}
    _, accuracy, bound = report.silo_sections(sales_run.context, silos)
    assert [row[0] for row in accuracy.rows] == [row[0] for row in bound.rows] == ["north", "south"]
    assert accuracy.rows[0][1] == pytest.approx(sales_run.fits["north"].scores["personal"])
    found = dict(zip(bound.columns, bound.rows[0], strict=True))
    assert 0 < found["Rademacher"] < found["bound"] > found["observed gap"]
    page = render(sales_run)
    assert "This is an estimate" in page
    assert page.count("<svg") >= 2


def test_the_sample_shows_the_latest_dates_beside_their_sales(sales_run, model, north):
    section = report.sample_section(sales_run.tables["north"], model)
    date, actual, *_ = section.rows[-1]
    history = north[0].set_index(["series_id", "date"])
    assert float(actual.replace(",", "")) == history.sales[section.title.split()[-1], date]


def test_a_bound_that_allows_any_loss_is_vacuous():
    assert Bound(windows=10, training_loss=0.1, test_loss=0.1, complexity=0.05).verdict == "vacuous"
    assert Bound(windows=300, training_loss=0.1, test_loss=0.1, complexity=0.05).verdict == "loose"


def test_metrics_match_sums_done_by_hand():
    actual, forecast = np.array([0, 10, 20, np.nan]), np.array([2.0, 8, 25, 99])
    assert metrics.wape(actual, forecast) == pytest.approx(9 / 30)
    assert metrics.mape(actual, forecast) == pytest.approx((0.2 + 0.25) / 2)
    assert metrics.r_squared(actual, forecast) == pytest.approx(1 - 33 / 200)
    assert metrics.rmsse(actual, forecast, np.array([0, 0, 5, 7, 3.0])) == pytest.approx((11 / 10) ** 0.5)
    assert metrics.coverage(actual, forecast - 2, forecast + 2) == pytest.approx(2 / 3)
    assert np.flatnonzero(metrics.peaks(np.arange(40.0))).tolist() == [38, 39]
    assert np.isnan(metrics.wape(np.zeros(2), np.ones(2)))


def test_the_seasonal_naive_forecast_reaches_back_over_a_gap():
    sales = np.array([[10, 20, 30, *[np.nan] * 7, 99, 99], [np.nan, 5, *[np.nan] * 8, 99, 99]])
    assert naive_forecast(sales, np.array([10]), 4, 3)[:, 0].tolist() == [[20, 30, 10, 20], [5, 5, 5, 5]]
