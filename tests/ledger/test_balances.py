"""Each unit has one budget for life, and only the public record decides what the silo answers."""

import numpy as np
import pytest

from fedkg.engine.planning import plan_job
from fedkg.errors import StateError
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.privacy.population import Population
from fedkg.tables.options import ReadOptions
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.registry import get_task, usable_tasks
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import datasets, erasure, personal
from fedkg_silo.budget import budgets
from fedkg_silo.id_space import IdSpace
from fedkg_silo.lineage import own_units_lineage
from fedkg_silo.policy import Policy
from fedkg_silo.versions import Versions
from roll_call import JOB, STEP, RollCall, epsilon_for
from stand_ins import StandInCoordinator, set_policy

pytestmark = pytest.mark.promises


def test_exhausted_users_drop_out_silently_and_new_ones_bring_new_budget(hub):
    assert hub.run() == {0}
    hub.add([1])
    assert hub.run() == {0, 1}
    hub.add([2])
    assert [hub.run(), hub.run(), hub.run()] == [{1, 2}, {2}, set()]


def test_a_copied_file_neither_renews_the_budget_nor_brings_a_forgotten_user_back(hub):
    hub.add([1, 2])
    hub.run()
    erasure.forget(hub.homes["a"], "poi", ["p2"])
    hub.register("poi2027", column="User ID")
    assert [each.epsilon_spent for each in budgets(hub.homes["a"])] == [pytest.approx(epsilon_for(1))] * 2
    hub.add([3])
    assert hub.run(dataset="poi2027") == {0, 1, 3}
    assert [hub.run(dataset="poi2027"), hub.run(dataset="poi")] == [{3}, set()]


def test_another_id_column_does_not_renew_the_budget(hub):
    hub.run()
    hub.register("by-mail", column="mail", letter="m")
    hub.add([1])
    assert [hub.run(dataset="by-mail"), hub.run(dataset="by-mail")] == [{0, 1}, {1}]
    assert hub.run() == set()
    hub.add([2])
    assert hub.run() == {2}


def test_only_declared_kinds_that_differ_have_separate_budgets():
    def space(task, kind=None, **columns):
        return IdSpace.of(f"{task} {columns}", task, {"columns": columns}, kind)

    users, series = space("poi", user_id="Customer"), space("sales", series_id="store+item")
    assert not users.overlaps(series) and not series.overlaps(users)
    by_store = space("sales", series_id="store+item", unit="store")
    assert by_store.overlaps(series) and by_store.overlaps(users) and not by_store.shares_ids_with(series)
    assert not space("sales", "series", series_id="store+item", unit="store").overlaps(users)
    assert space("sales", series_id="customer").shares_ids_with(users)
    assert space("sales", series_id="customer").overlaps(users)


def test_the_same_users_under_another_task_are_charged_and_stay_forgotten(hub):
    home, path = hub.homes["a"], hub.folder / "spending.csv"
    hub.add([1])
    hub.run()
    erasure.forget(home, "poi", ["p1"])
    for name, column in ("spending", "user_id"), ("products", "series_id"):
        rows = "".join(f"{each},2029-01-0{day},1\n" for each in ("p0", "p1") for day in (1, 2, 3))
        (path := path.with_stem(name)).write_text(f"{column},date,sales\n{rows}")
        options = ReadOptions(columns={"series_id": column})
        datasets.register(home, datasets.examine(path, options, task="sales", name=name))
    found = {each.dataset: (each.units, each.epsilon_spent) for each in budgets(home)}
    assert found["spending"] == (1, pytest.approx(epsilon_for(1))) and found["products"] == (2, 0)


def test_the_admitted_set_is_fixed_across_restarts_and_file_changes(hub):
    hub.add([1])
    hub.plan()
    hub.try_to_form()
    hub.add([2])
    hub.remove([1])
    hub.restart("a")
    hub.try_to_form()
    assert hub.call(0) == {0}
    hub.add([1])
    set_policy(hub.homes["a"], epsilon_total=8)
    hub.restart("a")
    hub.try_to_form()
    assert hub.call(1) == {0, 1}


def test_nothing_is_released_unless_the_admitted_set_is_on_disk(hub):
    hub.plan()
    hub.offer("a")
    hub.homes["a"].database.run("PRAGMA query_only = ON")
    with pytest.raises(StateError):
        hub.try_to_form()
    assert hub.step("a", 0).refused == wire.NO_COHORT


def test_open_jobs_hold_their_users_budget_and_the_unsent_returns(hub):
    jobs = []
    for expected in {0}, {0}, set():
        hub.plan()
        hub.try_to_form()
        assert hub.call(0) == expected
        jobs.append(hub.hash)
    for hub.hash in jobs:
        hub.end_all()
    assert budgets(hub.homes["a"])[0].epsilon_spent == pytest.approx(epsilon_of(2 * STEP, 1e-6))
    assert [hub.run(), hub.run()] == [{0}, set()]


def test_a_lowered_cap_silently_leaves_users_out_of_an_open_job_at_its_next_step(hub):
    set_policy(hub.homes["a"], epsilon_per_year=None)
    hub.run()
    hub.add([1])
    hub.plan()
    hub.try_to_form()
    assert hub.call(0) == {0, 1}
    set_policy(hub.homes["a"], epsilon_total=epsilon_for(1.5))
    assert hub.call(1) == {1}
    set_policy(hub.homes["a"], epsilon_total=8)
    assert hub.call(2) == {1}
    hub.end_all()
    assert budgets(hub.homes["a"])[0].epsilon_spent == pytest.approx(epsilon_of(JOB + STEP, 1e-6))


def test_a_user_who_cannot_pay_takes_the_same_work_as_one_who_can(hub, monkeypatch):
    encoded, encode = [], RollCall.encode
    monkeypatch.setattr(
        RollCall, "encode", staticmethod(lambda _, unit, rng: encoded.append(unit.id) or encode(_, unit, rng))
    )
    assert [hub.run() for _ in range(3)] == [{0}, {0}, set()]
    assert encoded.count("p0") == 3


def test_users_who_are_not_admitted_add_exactly_zero_in_every_stage(tmp_path):
    hub = StandInCoordinator(tmp_path, users=12)
    job, table = hub.job, get_task("poi").read(hub.data / "silos/a.csv")
    units, state = job.units(table), hub.snapshot.state
    counted = [at % 3 > 0 for at in range(len(units))]
    masked, fewer, everyone = (
        Population(job.context, each, secret=b"key")
        for each in (units, units.take(np.flatnonzero(counted).tolist()), units)
    )
    masked.count_only(counted)
    for step in (step for step in job.spec.steps if step.in_stage == 0):
        query = step.stage.query(job.context, state)
        sums = [each.clipped_sum(step, state, query) for each in (masked, fewer, everyone)]
        assert np.array_equal(sums[0], sums[1]) and not np.array_equal(sums[0], sums[2])


def test_the_yearly_limit_holds_over_any_365_days_and_under_any_name(hub, clock):
    set_policy(hub.homes["a"], epsilon_per_year=epsilon_for(2))
    hub.register("again")
    hub.plan()
    hub.try_to_form()
    clock.advance(100)
    for index in range(3):
        hub.call(index)
    hub.end_all()
    released = clock.now().timestamp()
    clock.advance(200)
    hub.run()
    for days, reason in (164, wire.OVER_TOTAL_CAP), (2, 0):
        clock.advance(days)
        told = hub.silos["a"].status().datasets[1]
        assert told.cost_left == pytest.approx(0 if reason else JOB, abs=1e-5)
        assert [each.cost for each in told.expiries] == pytest.approx([JOB] * (2 if reason else 1))
        assert not reason or 365 <= (told.expiries[0].time - released) / 86_400 <= 366
        hub.plan(dataset="again")
        assert hub.offer("a").refused == reason


def test_the_yearly_limit_follows_epsilon_total_unless_it_is_set():
    assert Policy().yearly_epsilon == 8
    assert [Policy(epsilon_total=total, epsilon_per_job=10).yearly_epsilon for total in (5, 100)] == [5, 100]
    assert Policy(epsilon_total=100, epsilon_per_year=6).yearly_epsilon == 6


def test_with_turnover_monthly_jobs_still_run_in_the_fifth_year(hub, clock, monkeypatch):
    """The default policy. Each month 5 synthetic users join, and each has a chance of 1 in 30 of leaving."""
    home, rng, cap = hub.homes["a"], np.random.default_rng(0), cost_of(8, 1e-6)
    home.policy_path.write_text(Policy().to_toml())
    monkeypatch.setattr(
        get_task("poi"), "stages", lambda _: [RollCall(name="r", rounds=1, steps=5, weight=1)]
    )
    hub.add(range(1, 100), days_ago=400)
    took_part = []
    for month in range(60):
        hub.add(range(100 + 5 * month, 105 + 5 * month))
        hub.remove({person for person, _ in hub.rows if rng.random() < 1 / 30})
        took_part.append(len(hub.run(steps=5)))
        clock.advance(365 / 12)
    assert min(took_part[48:]) >= 40
    assert 0.95 * cap < max(hub.sent.values()) <= cap
    bound = own_units_lineage(home, home.registry.now().dataset("poi")).cost
    assert max(hub.sent.values()) <= bound <= cap < home.ledger.spent("poi") / 4


def test_a_card_states_the_whole_lineage_and_what_the_silos_own_users_paid(tmp_path):
    hub = StandInCoordinator(tmp_path)
    hub.form()
    hub.step("a", 0)
    hub.hand_over("a")
    version = personal.refresh(hub.homes["a"], None, force=True)
    card = Versions(hub.homes["a"], "poi").cards()[version]
    assert card.guarantee.epsilon == pytest.approx(4)
    assert card.own_guarantee.epsilon == pytest.approx(epsilon_of(hub.params(0).cost, 1e-6))


@pytest.mark.parametrize("statement", ["DELETE FROM balances", "UPDATE balances SET piece = zeroblob(99)"])
def test_damaged_balances_stop_the_silo(hub, statement):
    hub.run()
    hub.homes["a"].database.run(statement)
    hub.plan()
    with pytest.raises(StateError, match="balances have changed"):
        hub.try_to_form()


def test_the_balances_hold_no_id_and_do_not_grow_with_jobs(hub):
    set_policy(hub.homes["a"], epsilon_total=8)
    hub.add(range(1, 300))
    sizes = []
    for _ in range(6):
        hub.run(steps=1)
        [(stored,)] = hub.homes["a"].database.run("SELECT piece FROM balances")
        sizes.append(len(stored))
    assert sizes[-1] == sizes[1] < 40 * 300 and b"p299" not in stored


@pytest.mark.parametrize("task", usable_tasks(), ids=lambda task: task.name)
def test_every_task_tells_the_ledger_of_all_its_units_and_their_id_column(tmp_path, task):
    settings = task.write_demo_data(tmp_path)
    table = task.read(next(iter(silo_files(tmp_path).values())))
    job, spans = (
        plan_job(task, [table] * 3, public_file(task, tmp_path), settings=settings),
        task.unit_spans(table),
    )
    assert sorted(spans.ids) == sorted(job.units(table).ids) and (spans.first <= spans.last).all()
    assert task.unit_identity(table.options.columns)[1] in {None, *table.options.columns.values()}
