"""What the queries compute, against pandas, and what they refuse."""

import csv
import io
import re
import time
import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fedkg
from federations import write_town
from fedkg.engine.planning import plan_job
from fedkg.reports.page import render
from fedkg.task.registry import get_task
from fedkg.task.stage import Total
from fedkg.tasks.statistics.common.layout import lay_out
from fedkg.tasks.statistics.config import StatisticsSettings

TASK = get_task("statistics")
SHOP = {"name": "shop", "values": ["a", "b", "c"]}
PRICE = {"name": "price", "low": -5, "high": 20}
BOUNDS = {"by": [SHOP], "max_groups": 2, "max_rows": 2}


def purchases(seed, rows=400):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "unit_id": rng.geometric(0.03, rows),
            "shop": rng.choice(["a", "b", "c", "unlisted", None], rows),
            "price": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(8, 9, rows).round(2)),
        }
    )


def answer(queries, silos, method="published", **options):
    run = fedkg.simulate("statistics", silos, method=method, settings={"queries": queries}, **options)
    return next(iter(run.models.values())).estimates.to_pandas()


def by_hand(frame, measure):
    """One silo's bounded totals by shop, and by bin where the measure has them."""
    rows = frame[frame.shop.isin(SHOP["values"]) & (frame.price.notna() | (measure in ("rows", "users")))]
    rows = rows.assign(price=rows.price.clip(-5, 20), rows=1.0)
    rows["bin"] = ((rows.price + 5) // 5).clip(upper=4) if measure in ("histogram", "quantiles") else 0
    totals = rows.groupby(["unit_id", "shop", "bin"])[["rows", "price"]].sum()
    if measure == "users":
        totals["rows"] = 1.0
    measured = totals.price if measure == "sum" else totals.rows
    if measure == "quantiles":
        measured = measured.groupby(["unit_id", "shop"]).sum()
    bound = np.sqrt(2) * {"users": 1, "sum": 20}.get(measure, 2)
    scale = (bound / (measured**2).groupby("unit_id").sum() ** 0.5).clip(upper=1)
    assert 0.05 < (scale < 1).mean() < 0.9
    return totals.mul(scale, axis=0, level="unit_id").groupby(["shop", "bin"]).sum()


@pytest.mark.parametrize("measure", ["rows", "users", "sum", "mean", "histogram", "quantiles"])
def test_the_bounded_true_values_and_a_silos_exact_figures_are_those_of_pandas(measure):
    query = {"name": "q", "measure": measure, **BOUNDS} | {
        "users": {"max_rows": None},
        "rows": {},
        "sum": {"of": PRICE, "max_rows": 1},
        "histogram": {"of": PRICE | {"bins": 5}},
        "quantiles": {"of": PRICE | {"bins": 5}, "quantiles": [0.3]},
    }.get(measure, {"of": PRICE})
    silos = {"north": purchases(0), "south": purchases(1)}
    found = answer([query], silos)

    def figures(totals):
        if measure == "quantiles":
            shares = (part.rows.cumsum() / part.rows.sum() for _, part in totals.groupby("shop"))
            return [np.interp(0.3, [0, *each], range(-5, 21, 5)) for each in shares]
        return {"sum": totals.price, "mean": totals.price / totals.rows}.get(measure, totals.rows).tolist()

    north, south = (by_hand(frame, measure) for frame in silos.values())
    assert found.estimate.tolist() == pytest.approx(figures(north + south), rel=1e-5)
    assert found.own_bounded.tolist() == pytest.approx(figures(north))
    own = silos["north"].query("shop in ['a', 'b', 'c']").groupby("shop")
    exact = {
        "rows": own.size,
        "users": own.unit_id.nunique,
        "sum": own.price.sum,
        "mean": own.price.mean,
        "quantiles": lambda: own.price.quantile(0.3),
        "histogram": lambda: np.ravel(
            [np.histogram(p.dropna(), [-99, 0, 5, 10, 15, 99])[0] for _, p in own.price]
        ),
    }
    assert found.own.tolist() == pytest.approx(exact[measure]().tolist())


def counted(frame, *by, **options):
    query = {"name": "q", "measure": "rows", "by": by, "max_groups": 1, "max_rows": 1}
    found = answer([query], {"north": frame.assign(other=1)}, **options)
    assert (found.estimate > 0).equals(found.own > 0)
    return {" ".join(row[3 : 3 + len(by)]): row.own for row in found.itertuples() if row.own}


def test_rows_fall_into_the_groups_that_their_labels_name():
    times = pd.DataFrame({"at": ["2024-02-29T23:59:59.5+05:00", "2025-12-31 00:10", "1969-12-29", ""]})
    parts = {
        "hour": {"23": 1, "0": 2},
        "weekday": {"Thursday": 1, "Wednesday": 1, "Monday": 1},
        "day": {"29": 2, "31": 1},
        "month": {"2": 1, "12": 2},
        "quarter": {"Q1": 1, "Q4": 2},
    }
    for part, expected in parts.items():
        assert counted(times, {"name": "At", "part": part}) == expected
    spans = {"name": "at", "kind": "time", "edges": ["2024-01-01", "2024-02-29", "2025-12-31"]}
    assert counted(times, spans) == {"[2024-02-29, 2025-12-31)": 1}
    in_paris = fedkg.ReadOptions(timezone="Europe/Paris")
    assert counted(times, {"name": "at", "part": "hour"}, options=in_paris) == {"19": 1, "0": 2}
    numbers = pd.DataFrame({"x": [-0.1, 0, 0.3, 0.7, 1, 1.1, None]})
    tenths = {"name": "x", "low": 0, "high": 1, "bins": 10}
    assert counted(numbers, tenths) == {"[0, 0.1)": 1, "[0.3, 0.4)": 1, "[0.7, 0.8)": 1, "[0.9, 1]": 1}
    points = pd.DataFrame({"latitude": [1, 2, 5, 50], "longitude": [1, 1, 5, 1]})
    areas = {
        "old": {"latitude": [0, 2], "longitude": [0, 2]},
        "rest": {"latitude": [0, 9], "longitude": [0, 9]},
    }
    assert counted(points, {"name": "district", "areas": areas}) == {"old": 1, "rest": 2}


def test_dates_in_another_format_are_named_and_then_read():
    frame, month = pd.DataFrame({"at": ["03/04/2025", "25/04/2025"]}), {"name": "at", "part": "month"}
    with pytest.raises(fedkg.FedkgError, match=r"'03/04/2025'.*--date-format"):
        counted(frame, month)
    assert counted(frame, month, options=fedkg.ReadOptions(date_format="%d/%m/%Y")) == {"4": 2}


def test_check_ins_and_sales_are_read_as_their_own_tasks_read_them(tmp_path):
    visits = pd.read_csv(write_town(tmp_path, "a") / "silos/a.csv").assign(tz_offset_min=120)
    hours = (pd.to_datetime(visits.timestamp).dt.hour + 2) % 24
    found = counted(visits, {"name": "timestamp", "part": "hour"}, options=fedkg.ReadOptions(read_as="poi"))
    assert found == hours.astype(str).value_counts().to_dict()
    sales = pd.DataFrame({"store": 7, "date": pd.date_range("2025-01-30", periods=5), "sales": 3, "promo": 1})
    by = (
        {"name": "date", "part": "month"},
        {"name": "promo", "values": ["1"]},
        {"name": "store", "values": ["7"]},
    )
    assert counted(sales, *by, options=fedkg.ReadOptions(read_as="sales")) == {"1 1 7": 2, "2 1 7": 3}


@pytest.mark.promises
def test_other_users_spelling_of_a_category_moves_nobody_into_another_group():
    """The reader spells a category as most rows do, and keeps one of a user's duplicate check-ins."""
    row = {"poi_id": "p", "timestamp": "2025-01-01T10:00Z", "latitude": 1, "longitude": 2}
    query = {
        "name": "q",
        "measure": "users",
        "by": [{"name": "category", "values": ["bar!", "Cafe"]}],
        "max_groups": 1,
    }
    groups = []
    for others in [], ["Bar"] * 3, ["b-a-r"] * 3:
        rows = [row | {"user_id": "ann", "category": label} for label in ("bar", "Cafe")]
        rows += [row | {"user_id": "bob", "poi_id": n, "category": label} for n, label in enumerate(others)]
        table = TASK.read(pd.DataFrame(rows), fedkg.ReadOptions(read_as="poi"))
        job = plan_job(TASK, [table] * 3, None, settings={"queries": [query]})
        groups.append(job.units(table)[0].rows["group.0"].tolist())
    assert groups == [[0]] * 3


def test_the_answer_is_one_cohorts_mean_and_widens_when_steps_are_lost():
    job = plan_job(TASK, [TASK.read(purchases(0))] * 4, None, settings={})
    assert sum(step.share for step in job.spec.steps) == pytest.approx(1)

    def after(*cohorts):
        state = job.start().state
        for step, cohort in zip(job.spec.steps, cohorts, strict=False):
            total = Total(torch.tensor([100.0 * len(cohort), 0]), 2, 50, 0, 0)
            total = replace(total, members=len(cohort), cohort=cohort) if cohort else None
            state = step.stage.apply_update(job.context, step, state, total)
        found = TASK.answer(job.context, state)
        [estimate], _, [high] = found.figures[0].interval
        return found.silos, round(estimate / 101.12, 2), round((high - estimate) / 1.0112 / 1.96, 2)

    assert after(*["abcd"] * 16) == (4, 4, 0.5)
    assert after(*["abcd", "", "", ""] * 4) == (4, 4, 1)
    assert after("abcd", "", *["abc"] * 16) == (3, 3, 0.5)
    assert after(*["abcd"] * 4, *["abc"] * 5, *["abd"] * 5) == (4, 4, 1)
    assert np.isnan(TASK.answer(job.context, job.start().state).columns()["estimate"]).all()


ROWS = {"name": "q", "measure": "rows", "max_rows": 1, "max_groups": 1}
FINE = [{"name": name, "low": 0, "high": 1, "bins": 1000} for name in "wxyz"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"measure": "median"}, "'histogram' or 'quantiles'"),
        ({"measure": "mean"}, "needs a column and its range"),
        ({"measure": "quantiles", "of": PRICE}, "needs its levels"),
        ({"measure": "sum", "of": PRICE | {"high": -5}}, "low below high"),
        ({"measure": "histogram", "of": {"name": "price", "edges": [0, 5, 5]}}, "must rise"),
        ({"max_rows": None}, "needs max_rows"),
        ({"by": [SHOP], "max_groups": None}, "needs max_groups"),
        ({"by": ["shop"]}, "a group is a table"),
        ({"by": [{"name": "shop", "kind": "text"}]}, "values"),
        ({"by": [SHOP | {"values": ["a", "a"]}]}, "twice"),
        ({"by": [PRICE | {"kind": "number"}]}, "needs bins or edges"),
        ({"by": [SHOP, SHOP]}, "twice"),
        ({"by": FINE}, "1,000,000,000,000 cells.*limit is 100,000"),
        ({"by": [SHOP | {"values": [f"{n:0>150}" for n in range(450)]}]}, "over 60,000 bytes"),
        ({"by": [SHOP | {"name": "shoop"}]}, "no text column 'shoop' among .*'shop'"),
        ({"measure": "sum", "of": PRICE | {"name": "shop"}}, "'shop' is not a number"),
    ],
)
def test_a_bad_query_is_refused_quickly_with_its_cause(changes, message):
    silos, began = {"north": purchases(0), "south": purchases(1)}, time.process_time()
    with pytest.raises(fedkg.FedkgError, match=message):
        answer([ROWS | changes], silos, "private")
    assert time.process_time() - began < 5


def test_labels_stay_text_in_the_csv_the_page_and_a_saved_answer(tmp_path):
    labels = ["=1+1", "<script>x</script>", r"$\frac{$", 'a,"b"', "007"]
    frame = pd.DataFrame({"low": labels * 2, "kind": labels * 2})
    by = [{"name": name, "values": labels} for name in frame]
    settings = {"queries": [ROWS | {"name": "$<b>^^$", "by": by}, ROWS]}
    run = fedkg.simulate("statistics", {"north": frame, "south": frame}, tmp_path, settings=settings)
    page, text = render(run), (tmp_path / "statistics.csv").read_text()
    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;" in page
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["kind"] for row in rows[:5]] == ["'=1+1", *labels[1:]] and rows[5]["by low"] == labels[1]
    assert "own" not in rows[0] and text == run.answer.to_csv()
    saved = fedkg.load(tmp_path / "models/north", "statistics").estimates
    assert saved.to_csv() == run.models["north"].estimates.to_csv()
    assert saved.to_polars()["own"].to_list()[::6] == [2] * 5


def test_the_dry_runs_errors_are_the_answers(tmp_path):
    settings = TASK.write_demo_data(tmp_path)
    job = plan_job(
        TASK, [TASK.read(tmp_path / "silos/bookshop.csv")] * 2, None, settings=settings, epsilon=20
    )
    silos = dict.fromkeys("ab", tmp_path / "silos/bookshop.csv")
    run, slots = (
        fedkg.simulate("statistics", silos, settings=settings, epsilon=20),
        lay_out(job.context.settings),
    )
    for line, each, slot in zip(job.expected_errors(2), run.answer.figures, slots, strict=True):
        error = float(re.search(r"±([\d,.]+)", line)[1].replace(",", ""))
        if each.query.measure == "mean":
            rows = run.state["answer.totals"][slot.start : slot.end].numpy().reshape(-1, 2).sum(1) / slot.gain
            assert 0.7 < np.median((each.interval.high - each.interval.low) / 2 * rows / 1000) / error < 1
        elif each.query.measure != "quantiles":
            assert each.interval.high - each.interval.estimate == pytest.approx(error, rel=0.01)


def test_the_manuals_examples_work(run_manual):
    names, blocks = run_manual("statistics.md")
    assert isinstance(names["run"].answer, fedkg.Estimates)
    assert len(StatisticsSettings.parse(tomllib.loads(blocks["toml"])).queries) == 3
