"""With periods, the unit is one id in one calendar period."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from fedkg.engine.periods import Period
from fedkg.engine.planning import plan_job
from fedkg.engine.spec import JobRequest
from fedkg.errors import InputError
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.registry import get_task
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.budget import budgets, in_words
from roll_call import epsilon_for
from stand_ins import set_policy

pytestmark = pytest.mark.promises


def refusal(hub, **job):
    hub.plan(**job)
    return hub.offer("a").refused


def test_each_period_has_its_own_budget_and_both_figures_are_shown(hub, clock):
    set_policy(hub.homes["a"], periods={"poi": "quarter"})
    hub.add([0, 1], days_ago=60)
    hub.add([0, 2])
    assert [hub.run(period="2029-Q4"), hub.run(period="2029-11")] == [{0, 1}, {0, 1}]
    assert refusal(hub, period="2029-12") == wire.OVER_TOTAL_CAP
    assert hub.run(period="2030-Q1") == {0, 2}
    assert refusal(hub) == refusal(hub, period="2029") == wire.NEEDS_PERIOD
    assert refusal(hub, period="2030-Q2") == wire.PERIOD_CLOSED
    assert refusal(hub, period="2030-13") == wire.MALFORMED
    [budget] = budgets(hub.homes["a"])
    assert budget.epsilon_by_period == pytest.approx({"2029-Q4": epsilon_for(2), "2030-Q1": epsilon_for(1)})
    assert (budget.epsilon_spent, budget.epsilon_all_periods) == pytest.approx(
        (epsilon_for(2), epsilon_for(3))
    )
    assert all(f"{epsilon_for(jobs):.3g}" in "".join(in_words(budget)) for jobs in (1, 2, 3))


def test_periods_that_a_whole_history_job_has_read_are_closed(hub, clock):
    hub.add([1], days_ago=-20)
    assert hub.run() == {0, 1}
    clock.advance(30)
    hub.add([0, 1])
    hub.register("again")
    set_policy(hub.homes["a"], periods={"poi": "month", "again": "month"})
    assert refusal(hub, period="2029-06") == wire.PERIOD_CLOSED
    assert refusal(hub, period="2030-01", dataset="again") == wire.PERIOD_CLOSED
    # The row of person 1 was dated February when the job in January read it.
    assert hub.run(period="2030-02") == {0}


def test_changing_the_periods_renews_nothing(hub):
    home = hub.homes["a"]
    hub.add([0], days_ago=60)
    set_policy(home, periods={"poi": "quarter"})
    hub.run(period="2029-Q4")
    hub.plan(period="2029-Q4")
    hub.try_to_form()
    hub.call(0)
    set_policy(home, periods=None)
    assert hub.step("a", 1).refused == wire.NEEDS_PERIOD
    hub.end_all()
    assert hub.run() == set()
    set_policy(home, periods={"poi": "month"})
    assert refusal(hub, period="2029-11") == wire.PERIOD_CLOSED


def test_a_silo_without_periods_charges_those_in_the_period_from_their_lifetime_budget(hub):
    hub.add([1], days_ago=60)
    assert [hub.run(period="2029-Q4") for _ in range(3)] == [{1}, {1}, set()]
    assert hub.run() == {0}


@pytest.mark.parametrize("name", ["poi", "sales"])
def test_a_job_reads_no_row_outside_its_period(tmp_path, name):
    task = get_task(name)
    settings = task.write_demo_data(tmp_path)
    table = task.read(next(iter(silo_files(tmp_path).values())))
    spans = task.unit_spans(table)
    middle = datetime.fromtimestamp((spans.first.min() + spans.last.max()) / 2, UTC)
    period = Period.parse(f"{middle:%Y-%m}")
    job = plan_job(task, [table] * 3, public_file(task, tmp_path), settings=settings, period=str(period))
    column, seconds = ("time", 1) if name == "poi" else ("day", 86_400)
    read = np.concatenate([unit.rows[column] for unit in job.units(table)]).astype(np.int64) * seconds
    every = getattr(table, column).astype(np.int64) * seconds
    inside = every[(period.start <= every) & (every < period.end)]
    assert sorted(read) == sorted(inside) and 0 < len(inside) < len(every)


def test_a_relative_period_counts_from_the_runs_own_local_time():
    new_year = datetime(2031, 1, 1, 0, 30, tzinfo=ZoneInfo("Asia/Tokyo"))
    for text, moment, expected in [
        ("last-month", new_year, "2030-12"),
        ("last-quarter", new_year, "2030-Q4"),
        ("last-year", new_year, "2030"),
        ("last-quarter", new_year - timedelta(hours=1), "2030-Q3"),
        ("2026-Q3", new_year, "2026-Q3"),
    ]:
        assert JobRequest(task="sales", period=text).at(moment).period == expected
    with pytest.raises(InputError, match="is not a period"):
        JobRequest(task="sales", period="2026-7").at(new_year)
