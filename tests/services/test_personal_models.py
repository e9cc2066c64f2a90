"""A silo's life after a job: versions, refresh and serving, all without a coordinator."""

import json
import threading
from dataclasses import replace
from functools import partial

import pytest

import fedkg
from federations import wait_for
from fedkg.errors import FedkgError, InputError
from fedkg.task.model import Comparison
from fedkg.task.registry import get_task
from fedkg_silo import personal
from fedkg_silo.versions import Versions
from lone_silo import Operator, Server, add_rows, after_a_job, request_to
from stand_ins import StandInCoordinator

SECRET = "a-token-of-some-length"
WORSE = Comparison(metric="NDCG@10", new=0.1, previous=0.2, margin=0.05, higher_is_better=True)


@pytest.fixture
def hub(tmp_path):
    hub = after_a_job(tmp_path)
    # As after a crash between receiving the model and fitting.
    hub.workers["silo"].start()
    wait_for(lambda: hub.versions.dataset.measured_job)
    hub.workers["silo"].stop()
    return hub


@pytest.fixture
def operator(tmp_path, hub):
    with Operator(tmp_path) as commands:
        yield commands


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
    monkeypatch.setattr(get_task("poi"), "fit", lambda *given: replace(fit(*given), comparison=WORSE))
    assert personal.refresh(hub.home, None) is None
    assert hub.versions.usable() == [1]


def never_better():
    fit = get_task("poi").fit
    get_task("poi").fit = lambda *given: replace(fit(*given), comparison=WORSE)


def test_a_rejected_fit_is_listed_with_both_scores_and_its_data_is_served(hub, operator):
    server, operator.faults["command"] = Server(operator), never_better
    add_rows(hub, "newcomer", "place-3")
    code, printed = operator.command("refresh")
    assert code == 0 and "new 0.1000, in use 0.2000" in printed
    wait_for(lambda: server.answer("/recommend", user_id="newcomer")["history_rows"] == 12)
    assert server.version() == server.metric("fedkg_silo_fits_rejected") == 1
    [fit] = json.loads(operator.command("models", "--rejected", "--json")[1])
    assert (fit["score"], fit["score_in_use"], fit["version_in_use"]) == (0.1, 0.2, 1)
    assert "score in use" in operator.command("models")[1]
    [listed] = json.loads(operator.command("models", "--json")[1])
    assert list(listed) == ["version", "in_use", "created", "metric", "scores", "privacy", "path"]


def test_a_server_tries_a_failed_swap_again(hub, operator):
    personal.refresh(hub.home, None, force=True)
    server, checksums = Server(operator), hub.versions.path(1) / "SHA256SUMS"
    aside = checksums.rename(hub.data / "aside")
    hub.versions.roll_back(1)
    wait_for(lambda: server.metric("fedkg_serve_swap_failing", part="model"))
    assert server.version() == 2
    aside.rename(checksums)
    wait_for(lambda: server.version() == 1 and not server.metric("fedkg_serve_swap_failing", part="model"))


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
    hub.workers["a"].stop()


def serve(operator, *options):
    return Server(operator, *options).address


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
