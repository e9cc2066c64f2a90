"""A silo's life after a job: versions, refresh, forget and serving, all without a coordinator."""

import http.client
import json
import subprocess
import threading
from dataclasses import replace
from functools import partial

import pytest

import fedkg
from federations import Federation, wait_for
from fedkg.errors import FedkgError, InputError
from fedkg.simulation import private_steps
from fedkg.task.model import Comparison
from fedkg.task.registry import get_task
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import datasets, personal
from fedkg_silo.versions import Versions
from fedkg_silo.worker import Worker
from stand_ins import StandInCoordinator

SECRET = "a-token-of-some-length"


@pytest.fixture
def hub(tmp_path):
    """Silo `silo` took no part in the job, and has just fetched its model."""
    hub = StandInCoordinator(tmp_path, ["silo", "b", "c"])
    tables = [get_task("poi").read(hub.data / f"silos/{name}.csv") for name in "bc"]
    *_, (_, snapshot, _) = private_steps(hub.job, tables)
    outcome = wire.Outcome(job=hub.hash, spec=hub.text, model=hub.model(snapshot.for_silos.state))
    assert hub.ask("silo", outcome=outcome).HasField("accepted")
    hub.home, hub.versions = hub.homes["silo"], Versions(hub.homes["silo"], "poi")
    # As after a crash between receiving the model and fitting.
    Worker(hub.home).start()
    wait_for(lambda: hub.versions.dataset.fitted_job)
    return hub


@pytest.fixture
def operator(tmp_path, hub):
    with Federation(tmp_path) as commands:
        commands.home = lambda name: tmp_path
        yield commands


def add_rows(hub, user, place, count=12):
    with (hub.data / "silos/silo.csv").open("a") as file:
        file.writelines(f"{user},2025-02-{day + 1:02}T12:00:00Z,{place},48.5,11.5\n" for day in range(count))


def all_places(model):
    return set(fedkg.load(model).feature_store.own_places.names)


def test_refresh_learns_new_places_for_free_and_versions_never_change(hub, operator):
    first = {path.name: path.read_bytes() for path in hub.versions.path(1).iterdir()}
    add_rows(hub, "newcomer", "just-opened")
    operator.run("", "silo", "refresh", "--force")
    assert "just-opened" in all_places(hub.versions.path(2)) - all_places(hub.versions.path(1))
    assert hub.home.ledger.committed("poi") == 0
    operator.run("", "silo", "rollback")
    assert [(m["version"], m["in_use"]) for m in operator.listed("", "silo", "models")] == [
        (1, True),
        (2, False),
    ]
    assert personal.refresh(hub.home, None, force=True) == 3
    assert {path.name: path.read_bytes() for path in hub.versions.path(1).iterdir()} == first
    with pytest.raises(InputError, match="1, 2, 3"):
        hub.versions.roll_back(9)


@pytest.mark.promises
def test_a_model_that_validates_worse_is_not_promoted(hub, monkeypatch):
    fit = get_task("poi").fit
    worse = Comparison(metric="NDCG@10", new=0.1, previous=0.2, margin=0.05, higher_is_better=True)
    monkeypatch.setattr(get_task("poi"), "fit", lambda *given: replace(fit(*given), comparison=worse))
    assert personal.refresh(hub.home, None) is None
    assert hub.versions.usable() == [1]


def test_a_forgotten_unit_leaves_only_a_keyed_hash_and_stays_gone(hub, operator):
    def traces():
        # In another process, because closing a file here would drop SQLite's locks on it.
        return subprocess.run(["grep", "-rl", "shy-", hub.home.folder], capture_output=True).stdout

    add_rows(hub, "shy-person", "shy-hideout")
    personal.refresh(hub.home, None, force=True)
    assert traces()
    with pytest.raises(InputError, match="no id 'shy-persno'"):
        personal.forget(hub.home, None, ["shy-persno"])
    operator.run("", "silo", "forget", "shy-person")
    assert [path.name for path in hub.versions.path(3).parent.iterdir()] == ["3"]
    assert (
        hub.versions.dataset.forgotten
        == {hub.home.unit_hash("shy-person")}
        != {hub.homes["b"].unit_hash("shy-person")}
    )
    with pytest.raises(InputError):
        hub.versions.roll_back(2)
    operator.run("", "silo", "join", "--data", hub.data / "silos/silo.csv")
    personal.refresh(hub.home, None, force=True)
    hub.plan()
    hub.form(["silo", "b", "c"])
    assert "shy-person" not in hub.silos["silo"]._current.table.users
    assert "shy-person" not in datasets.read(hub.home, hub.versions.dataset, strict=True).users
    assert not traces()


@pytest.mark.promises
def test_a_silo_refits_between_rounds_if_the_job_asks_and_no_step_waits_for_it(tmp_path):
    hub = StandInCoordinator(tmp_path, "abc")
    hub.plan(task_settings={"rounds": 3, "steps": 1, "refit_each_round": True})
    hub.form()
    versions = Versions(hub.homes["a"], "poi")
    hub.workers["a"].start()
    with versions.changing():
        assert all(hub.step("a", step.index).HasField("release") for step in hub.job.spec.steps)
        assert not versions.in_use()
    assert fedkg.load(wait_for(versions.in_use)) and not versions.dataset.fitted_job


def request_to(address, path, body=None, **headers):
    connection = http.client.HTTPConnection(address, timeout=60)
    try:
        text = body if isinstance(body, str | None) else json.dumps(body)
        connection.request(
            "POST" if text else "GET", path, text, {"Content-Type": "application/json", **headers}
        )
        answer = connection.getresponse()
        return answer.status, answer.read().decode(), answer.getheader("Model-Version")
    except ConnectionError:
        return None, "", None
    finally:
        connection.close()


def serve(operator, *options):
    address = operator.free_address()
    operator.launch("", ["silo", "serve", "--listen", address, *options])
    wait_for(lambda: request_to(address, "/health")[0] == 200)
    return address


def test_serving_answers_and_swaps_models_without_dropping_a_request(hub, operator):
    address = serve(operator)
    call = partial(request_to, Authorization=f"Bearer {hub.home.token_path.read_text()}")
    for request in {"user_id": "silo-user-0", "k": 3}, {"k": 3}:
        places = json.loads(call(address, "/recommend", request)[1])["places"]
        assert len(places) == 3 and all(place["reason"] for place in places)
    assert "new_only" in call(address, "/openapi.json")[1]
    assert "fedkg_serve_request_duration_seconds_count 2" in call(address, "/metrics")[1]
    for bad in {"k": 0}, '{"latitude": NaN}', "{", {"categories": ["no such"]}:
        assert call(address, "/recommend", bad)[0] == 422
    assert call(address, "/recommend", "{}", **{"Content-Length": str(1 << 30)})[0] == 413

    refreshing = threading.Thread(target=personal.refresh, args=(hub.home, None), kwargs={"force": True})
    refreshing.start()
    answers = []
    wait_for(lambda: answers.append(call(address, "/recommend", {"k": 1})) or answers[-1][2] == "2")
    refreshing.join()
    assert {(status, version) for status, _, version in answers} == {(200, "1"), (200, "2")}


@pytest.mark.promises
def test_serving_asks_for_a_token_on_loopback_too(hub, operator, tmp_path):
    def status(address, token):
        return request_to(address, "/recommend", {"k": 1}, Authorization=f"Bearer {token}")[0]

    address = serve(operator)
    own = hub.home.token_path.read_text()
    assert hub.home.token_path.stat().st_mode & 0o777 == 0o600
    log = operator.log("").read_text()
    assert str(hub.home.token_path) in log and own not in log
    assert request_to(address, "/recommend", {"k": 1})[0] == request_to(address, "/metrics")[0] == 401
    assert [status(address, token) for token in (own, SECRET, "")] == [200, 401, 401]
    assert status(serve(operator), own) == 200

    (tmp_path / "token").write_text("short")
    with pytest.raises(FedkgError, match="at least 16"):
        operator.run("", "silo", "serve", "--token-file", tmp_path / "token")
    (tmp_path / "token").write_text(SECRET + "\r\n", encoding="utf-8-sig")
    address = serve(operator, "--token-file", tmp_path / "token")
    assert [status(address, token) for token in (own, SECRET)] == [401, 200]
