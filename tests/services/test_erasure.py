"""A forgotten user or series leaves every answer at once, and the models after the next refit."""

import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

import fedkg
from federations import wait_for
from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.task.registry import get_task
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg_silo import datasets, doctor, erasure, personal, removal
from fedkg_silo.versions import Versions
from lone_silo import Operator, Server, add_rows, add_sales, after_a_job

SHY = "shy-person"


@pytest.fixture
def hub(tmp_path):
    """With two versions, both of which know `SHY` and a place that only they visit."""
    hub = after_a_job(tmp_path)
    add_rows(hub, SHY, "shy-hideout")
    personal.catch_up(hub.home, "poi")
    personal.refresh(hub.home, None, force=True)
    return hub


@pytest.fixture
def operator(tmp_path, hub):
    with Operator(tmp_path) as commands:
        yield commands


def traces(hub):
    # In another process, because closing a file here would drop SQLite's locks on it.
    return subprocess.run(["grep", "-rl", "shy-", hub.home.folder], capture_output=True).stdout


def test_a_forgotten_unit_leaves_only_a_keyed_hash_and_stays_gone(hub, operator):
    assert traces(hub)
    with pytest.raises(InputError, match="no id 'shy-persno'"):
        erasure.forget(hub.home, None, ["shy-persno"])
    assert operator.command("forget", SHY)[0] == 0
    assert [path.name for path in hub.versions.path(3).parent.iterdir()] == ["3"]
    assert hub.versions.dataset.forgotten == {hub.home.unit_hash(SHY)} != {hub.homes["b"].unit_hash(SHY)}
    with pytest.raises(InputError):
        hub.versions.roll_back(2)

    head = hub.home.journal.head()
    assert operator.command("forget", SHY) == (0, "Already forgotten.\n")
    assert hub.home.journal.head() == head

    assert operator.command("join", "--data", hub.file)[0] == 0
    personal.refresh(hub.home, None, force=True)
    hub.plan(number=2)
    hub.form(["silo", "b", "c"])
    assert SHY not in hub.silos["silo"]._current.table.users
    assert SHY not in datasets.read(hub.home, hub.versions.dataset, strict=True).users
    assert not traces(hub)


@pytest.mark.promises
def test_a_silos_models_leave_a_forgotten_user_out_before_any_refit(hub, tmp_path):
    requests = tmp_path / "requests.csv"
    requests.write_text(
        "user_id,timestamp\n" + "".join(f"{u},2025-03-01T12:00:00Z\n" for u in (SHY, "nobody"))
    )

    def answers(model):
        return [[place.poi_id for place in each] for each in model.recommend(hub.file, requests, 40).places]

    loaded_before, copy = (
        fedkg.load(hub.versions.path(2)),
        shutil.copytree(hub.versions.path(2), tmp_path / "copy"),
    )
    assert answers(loaded_before)[0][0] == "shy-hideout"
    erasure.forget(hub.home, None, [SHY])
    (tmp_path / "link").symlink_to(hub.versions.path(1))
    for model in loaded_before, fedkg.load(hub.versions.path(2)), fedkg.load(tmp_path / "link"):
        shy, stranger = answers(model)
        assert shy == stranger and "shy-hideout" not in shy
    loaded_before.save(tmp_path / "saved")
    assert b"shy-" not in b"".join(path.read_bytes() for path in (tmp_path / "saved").iterdir())
    assert answers(fedkg.load(copy))[0][0] == "shy-hideout"
    # A model that never knew them does not read their rows from a history either.
    shy, stranger = answers(fedkg.load(hub.versions.path(personal.catch_up(hub.home, "poi"))))
    assert shy == stranger


@pytest.mark.parametrize("seed", range(4))
def test_taking_users_out_of_a_feature_store_gives_the_store_that_never_had_them(hub, seed):
    rng, task = np.random.default_rng(seed), get_task("poi")
    header, *lines = hub.file.read_text().splitlines()
    hub.file.write_text(f"{header},category\n" + "".join(f"{line},\n" for line in lines))
    with hub.file.open("a") as file:
        for number in range(6):
            file.write(
                f"silo-user-{number},2025-03-01T00:00:00Z,own-{number % 4},4{number % 4},9,odd-{number % 4}\n"
            )
    table, catalog = task.read(hub.file), hub.job.context.public
    gone = set(rng.choice(table.users, 1 + 2 * seed, replace=False)).__contains__
    taken_out = FeatureStore.of(table, catalog, None, seed).without(gone)
    never_had = FeatureStore.of(task.without(table, gone), catalog, None, seed)

    def rows(store):
        visits, users, names = store.visits, np.array(store.users), store.own_places.names
        moves = zip(
            users[visits.mover],
            names[visits.origin],
            names[visits.destination],
            visits.move_weight,
            strict=True,
        )
        return sorted(
            zip(users[visits.user], names[visits.place], visits.pattern.tolist(), strict=True)
        ), sorted(moves)

    assert rows(taken_out) == rows(never_had)
    for name in "ids", "index", "position", "category", "further_categories":
        assert np.array_equal(getattr(taken_out.own_places, name), getattr(never_had.own_places, name))
    for name in "popularity", "categories":
        assert getattr(taken_out.counts, name) == pytest.approx(getattr(never_had.counts, name), abs=1e-5)


@pytest.mark.parametrize(("columns", "unit"), [({}, "s7"), ({"unit": "store"}, "store3")])
def test_a_forgotten_series_or_store_is_forecast_as_a_new_one(hub, operator, tmp_path, columns, unit):
    history, future = add_sales(hub, **columns), tmp_path / "future.csv"
    future.write_text(
        "series_id,date\n" + "".join(f"{name},2025-03-02\n" for name in ("s0", "s7", "unknown"))
    )
    model, server = fedkg.load(Versions(hub.home, "sales").path(1)), Server(operator, "--dataset=sales")
    before = model.forecast(history, future).forecast
    erasure.forget(hub.home, "sales", [unit])
    assert server.answer("/forecast", series_id="s7", future=[{"date": "2025-03-02"}])["history_rows"] == 0
    server.process.terminate()
    assert server.process.wait(60) == 0
    after = model.forecast(history, future).forecast
    assert before[1] != before[2] and list(after) == [before[0], before[2], before[2]]


def test_serving_goes_on_through_erasures_which_share_the_servers_one_refit(hub, operator):
    server = Server(operator)
    assert server.answer("/recommend", user_id=SHY)["places"][0]["poi_id"] == "shy-hideout"
    with hub.versions.changing():  # As during a long fit.
        assert operator.command("forget", SHY)[0] == operator.command("forget", "silo-user-0")[0] == 0
        assert hub.versions.usable() == [1, 2] and server.metric("fedkg_silo_erasure_wait_seconds") > 0
        history = [{"poi_id": "shy-hideout", "timestamp": "2025-01-01T00:00:00Z"}]
        stranger = server.answer("/recommend", k=100)
        assert "shy-hideout" not in str(stranger)
        for own in {}, {"history": history}:
            assert server.answer("/recommend", user_id=SHY, k=100, **own) == stranger
    wait_for(lambda: server.answer("/recommend", k=1) and server.version() == 3)
    assert hub.versions.usable() == [3] and server.metric("fedkg_silo_erasure_wait_seconds") == 0
    wait_for(lambda: not traces(hub))


def die_in_the_fit():
    get_task("poi").fit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def die_before_pruning():
    prune = Versions.prune
    Versions.prune = lambda self: (
        prune(self) if self.dataset.pending_erasures else os.kill(os.getpid(), signal.SIGKILL)
    )


@pytest.mark.parametrize("fault", [die_in_the_fit, die_before_pruning])
@pytest.mark.parametrize("successor", ["agent", "refresh", "forget"])
def test_a_killed_erasure_leaves_a_model_and_is_finished_by_whatever_runs_next(
    hub, operator, fault, successor
):
    operator.faults["command"] = fault
    assert operator.command("forget", SHY)[0] == -signal.SIGKILL
    operator.faults.clear()
    assert SHY not in fedkg.load(hub.versions.in_use()).feature_store.users and traces(hub)
    if successor == "agent":
        hub.workers["silo"].start()
        wait_for(lambda: not hub.versions.know_forgotten_units())
        hub.workers["silo"].stop()
    else:
        assert operator.command(*{"refresh": ["refresh"], "forget": ["forget", SHY]}[successor])[0] == 0
    assert hub.versions.usable()[0] == 3 and not traces(hub)


def test_a_unit_that_is_forgotten_during_a_fit_gets_a_refit_that_does_not_learn_from_it(hub, monkeypatch):
    fit, previous = get_task("poi").fit, []

    def interrupted(*given):
        previous.append(given[-1])
        erasure.forget(hub.home, None, [SHY])
        return fit(*given)

    monkeypatch.setattr(get_task("poi"), "fit", interrupted)
    assert personal.refresh(hub.home, None, force=True) == 3
    assert SHY not in fedkg.load(hub.versions.path(3)).feature_store.users
    assert hub.versions.roll_back(1) == 1
    assert [finding.ok for finding in doctor._data(hub.home) if finding.check == "erasure"] == [False]
    assert personal.catch_up(hub.home, "poi") == 4 and personal.catch_up(hub.home, "poi") is None
    assert previous[0] and previous[1] is None and not traces(hub)


def test_an_id_is_forgotten_even_while_the_file_is_missing(hub, operator):
    hub.file.unlink()
    assert "add --absent" in operator.command("forget", SHY)[1]
    code, printed = operator.command("forget", SHY, "--absent")
    assert code == 2 and "cannot be replaced yet" in printed
    assert SHY not in fedkg.load(hub.versions.in_use()).feature_store.users


def test_removing_a_data_set_deletes_its_models_and_keeps_its_record(hub, operator):
    hub.plan(number=2)
    hub.form(["silo", "b", "c"])
    assert hub.step("silo", 0).HasField("release")
    erasure.forget(hub.home, None, [SHY])
    budget, server = operator.command("budget", "--json"), Server(operator)
    assert operator.command("remove")[0] == operator.command("remove", "other")[0] == 2
    assert operator.command("remove", "poi")[0] == 0
    removal.remove(hub.home, "poi")
    assert not traces(hub) and hub.file.exists() and server.call("/recommend", {"k": 1})[0] == 503
    assert hub.step("silo", 1).refused and not hub.silos["silo"].status().datasets
    assert operator.command("budget", "--jobs")[0] == 0

    datasets.register(hub.home, datasets.examine(hub.file, ReadOptions(), task="poi", name=None))
    assert operator.command("budget", "--json") == budget
    assert hub.home.forgotten.contains(hub.versions.dataset, SHY) and not hub.versions.in_use()
    hub.hand_over("silo")
    assert personal.catch_up(hub.home, "poi") == 3
    wait_for(lambda: server.version() == 3)
