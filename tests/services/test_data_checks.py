"""A bad export changes no model and no answer, and is reported. Ordinary changes pass."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest

from federations import QUICK, wait_for
from fedkg.task.registry import get_task
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg_silo import datasets, doctor, erasure, personal
from fedkg_silo.data_summary import DataSummary
from fedkg_silo.intake import DataFault, Intake
from fedkg_silo.metrics import SiloMetrics
from lone_silo import Operator, Server, add_sales, after_a_job, request_to, sample

DAY = 86_400
COLLAPSES = {
    "dates": lambda lines: [re.sub(r"(\d{4})-(\d\d)-(\d\d)(T\S{9})?", r"\3.\2.\1", line) for line in lines],
    "header": lambda lines: lines[:1],
    "twentieth": lambda lines: lines[: 1 + len(lines) // 20],
}


@pytest.fixture
def hub(tmp_path):
    return after_a_job(tmp_path)


@pytest.fixture
def operator(tmp_path, hub):
    with Operator(tmp_path) as commands:
        yield commands


def spoil(file, how):
    good = file.read_text()
    file.write_text("".join(COLLAPSES[how](good.splitlines(keepends=True))))
    return good


def scraped(hub, name):
    return sample(generate_latest(SiloMetrics(hub.home, hub.workers["silo"]).registry).decode(), name)


def test_a_collapsed_export_keeps_the_old_model_and_data_until_it_is_forced(hub, operator):
    file, refresh = add_sales(hub), ("refresh", "--dataset=sales")
    server = Server(operator, "--dataset=sales")
    request = {"series_id": "s7", "future": [{"date": "2025-03-02"}]}
    before = server.answer("/forecast", **request)
    for how in COLLAPSES:
        good = spoil(file, how)
        code, printed = operator.command(*refresh)
        assert code == 2 and str(file) in printed
        assert server.metric("fedkg_silo_data_rejected") == 1
        assert [finding.ok for finding in doctor._data(hub.home)] == [True, False]
        assert (server.version(), server.answer("/forecast", **request)) == (1, before)
        file.write_text(good)
        Intake(hub.home, "sales").check()
        assert server.metric("fedkg_silo_data_rejected") == 0

    spoil(file, "twentieth")
    assert "24 usable rows, down from 480" in operator.command(*refresh)[1]
    assert operator.command(*refresh, "--force")[0] == 0
    wait_for(lambda: server.version() == 2)
    assert server.answer("/forecast", **request)["history_rows"] == 0
    assert server.metric("fedkg_silo_data_rejected") == 0


@pytest.mark.parametrize(("how", "first"), [("dates", True), ("header", True), ("twentieth", False)])
def test_the_agents_own_fit_waits_for_a_sound_file(hub, how, first):
    if not first:
        Intake(hub.home, "poi").accept()
    good = spoil(hub.file, how)
    hub.workers["silo"].start()
    wait_for(lambda: scraped(hub, "fedkg_silo_data_rejected"))
    assert not hub.versions.usable()
    hub.file.write_text(good)
    wait_for(hub.versions.in_use)
    hub.workers["silo"].stop()
    assert scraped(hub, "fedkg_silo_data_rejected") == 0


def test_a_server_that_starts_on_a_collapsed_file_answers_only_what_it_can_and_recovers(hub, operator):
    personal.catch_up(hub.home, "poi")
    good = spoil(hub.file, "twentieth")
    server = Server(operator)
    assert server.call("/recommend", {"user_id": "silo-user-5"})[0] == server.call("/health")[0] == 503
    history = [{"poi_id": "place-1", "timestamp": "2025-01-01T00:00:00Z"}]
    assert server.answer("/recommend", user_id="silo-user-5", history=history)["history_rows"] == 1
    assert (
        server.metric("fedkg_silo_data_rejected")
        == server.metric("fedkg_serve_swap_failing", part="data")
        == 1
    )
    hub.file.write_text(good)
    wait_for(server.version)
    assert server.answer("/recommend", user_id="silo-user-5")["history_rows"] == 14
    assert server.metric("fedkg_silo_data_rejected") == 0


@pytest.mark.promises
def test_the_data_check_changes_nothing_that_the_coordinator_sees(hub):
    names = ["silo", "b", "c"]
    Intake(hub.home, "poi").accept()
    spoil(hub.file, "twentieth")
    with pytest.raises(DataFault):
        Intake(hub.home, "poi").check()
    (hub.data / "silos/b.csv").unlink()
    hub.plan(number=2)
    hub.form(names)
    # The job reads the rows that are there, however few.
    assert list(hub.silos["silo"]._current.table.users) == ["silo-user-0"]
    reports = [hub.step(name, 0) for name in names]
    assert len({report.ByteSize() for report in reports}) == 1 and hub.total(0, reports).any()
    assert str(hub.silos["b"].status().datasets) == str(hub.silos["c"].status().datasets)


def summary(user, day, forgotten=0):
    nowhere = np.zeros(len(user))
    table = CheckIns.from_rows(user, ["p"] * len(user), day * DAY, nowhere, nowhere)
    return DataSummary.of(get_task("poi"), table, forgotten)


def heavy_tailed(seed):
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(200), 1 + (3 * rng.pareto(1, 200)).astype(int).clip(max=3000))
    return user, 19_000 + rng.integers(100, size=len(user))


@given(st.integers(0, 1000), st.integers(1, 199))
def test_growth_a_rolling_window_and_erasures_are_no_collapse(seed, erased):
    user, day = heavy_tailed(seed)
    rolled = summary(user[day < 19_090], day[day < 19_090])
    assert summary(user, day).collapse_since(rolled) is None
    assert summary(user[day >= 19_010], day[day >= 19_010]).collapse_since(rolled) is None
    # The largest users, who are also the only recent ones, are forgotten and their rows deleted.
    kept = ~np.isin(user, np.argsort(-np.bincount(user))[:erased])
    before = summary(user, day + 300 * ~kept)
    assert summary(user[kept], day[kept], erased).collapse_since(before) is None


def test_each_figure_alone_can_show_a_collapse_even_beside_erasures():
    user, day = np.repeat(np.arange(200), 20), 19_000 + np.arange(4000) % 20
    accepted = summary(user, day)
    assert "usable rows" in summary(user[::20], day[::20] + 19, 5).collapse_since(accepted)
    assert "users or series" in summary(user // 10, 19_000 + np.arange(4000) % 200, 5).collapse_since(
        accepted
    )
    assert "latest date" in summary(user, day - 30, 5).collapse_since(accepted)
    assert "set aside" in accepted.model_copy(update={"set_aside": 0.2}).collapse_since(accepted)
    assert accepted.collapse_since(summary(user, np.r_[day[:-1], 60_000])) is None


def test_forgetting_everyone_still_replaces_the_model(hub):
    personal.catch_up(hub.home, "poi")
    erasure.forget(hub.home, None, [f"silo-user-{number}" for number in range(6)])
    assert personal.catch_up(hub.home, "poi") == 2 and hub.versions.usable() == [2]


def test_a_missing_file_stops_no_other_data_set_and_can_be_removed(federation):
    federation.set_up("abc", start=False)
    retired = federation.folder / "retired.csv"
    retired.write_text((federation.data / "silos/b.csv").read_text())
    federation.run("a", "silo", "join", "--task=poi", "--dataset=retired", "--data", retired)
    retired.unlink()
    for name in "abc":
        federation.start(name)
    federation.finish(federation.submit("--rounds=1", *QUICK))
    wait_for(lambda: federation.silo("a").registry.now().dataset("poi").version)

    def metrics():
        return request_to(federation.metrics["a"], "/metrics")[1]

    rejected = [sample(metrics(), "fedkg_silo_data_rejected", dataset=name) for name in ("poi", "retired")]
    assert rejected == [0, 1]
    [finding] = (each for each in doctor._data(federation.silo("a")) if not each.ok)
    assert "fedkg silo remove retired" in finding.remedy
    federation.run("a", "silo", "remove", "retired")
    assert "retired" not in metrics()
    assert all(json.loads(line) for line in federation.log("a").read_text().splitlines())


def test_running_out_of_memory_in_a_read_or_a_fit_is_reported_as_that(hub, monkeypatch, caplog):
    def exhausted(*_, **__):
        return pa.allocate_buffer(1 << 60)

    with monkeypatch.context() as patch:
        patch.setattr("fedkg.tables.source._Loader._collect", exhausted)
        with pytest.raises(MemoryError):
            personal.refresh(hub.home, None)
    assert "out of memory" in Intake(hub.home, "poi").status().fault

    monkeypatch.setattr(get_task("poi"), "fit", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    worker = hub.workers["silo"]
    worker.start()
    wait_for(lambda: "memory ran out" in caplog.text)
    worker.stop()
    assert worker.failures == 1


def test_a_job_and_the_data_check_never_read_one_file_at_once(hub, monkeypatch):
    task, dataset = get_task("poi"), hub.home.registry.now().dataset("poi")
    read, meeting = task.read, threading.Barrier(2, timeout=0.5)

    def reading(*given, **named):
        with pytest.raises(threading.BrokenBarrierError):
            meeting.wait()
        return read(*given, **named)

    monkeypatch.setattr(task, "read", reading)
    with ThreadPoolExecutor() as pool:
        check = pool.submit(Intake(hub.home, "poi").check)
        assert len(datasets.read(hub.home, dataset, strict=False))
        check.result()
