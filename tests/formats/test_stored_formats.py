"""What a released version stored opens whole in this one."""

import tarfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedkg
from fedkg.engine.spec import JobRequest
from fedkg.storage.journal import verified
from fedkg.task.registry import get_task
from fedkg.transport.credentials import Credentials
from fedkg_coordinator import backup, rotation, views
from fedkg_coordinator.blobs import Blobs
from fedkg_coordinator.home import Home as CoordinatorHome
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.schedules import Schedules
from fedkg_coordinator.server import assemble
from fedkg_silo import datasets, personal, report
from fedkg_silo.budget import job_costs
from fedkg_silo.home import Home
from fedkg_silo.versions import Versions


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_silo_opens_with_its_keys_ledger_and_models(stored):
    silo = Home(stored / "silo")
    dataset = silo.registry.now().dataset(None)
    assert (silo.credentials().own.subject.name, silo.policy.epsilon_total) == ("a", 100)
    assert silo.identity_key.identity == Roster(CoordinatorHome(stored / "coordinator")).silos()["a"]
    assert dataset.forgotten == {silo.unit_hash("a-user-0")} and len(silo.registry.now().trusted) == 2
    [cost] = job_costs(silo)
    assert cost.releases > 2 and 1 < cost.epsilon_spent < 4 and not cost.open
    page = report.render(silo)
    assert "not recorded" in page and f"epsilon {cost.epsilon_spent:.3g}" in page
    assert fedkg.load(Versions(silo, "poi").in_use())
    table = get_task("poi").read(stored / "poi-data/silos/a.csv", fedkg.ReadOptions.parse(dataset.options))
    assert len(datasets.without_forgotten(silo, dataset, table).users) == 5
    datasets.register(silo, replace(dataset, path=stored / "poi-data/silos/a.csv"))
    assert personal.refresh(silo, "poi", force=True) == dataset.version + 1


@pytest.mark.parametrize("source", ["coordinator", "hub.backup"])
def test_a_coordinator_opens_from_its_folder_and_its_backup(stored, source):
    if source == "hub.backup":
        backup.restore(stored / source, stored / "restored")
    hub = CoordinatorHome(stored / ("restored" if source == "hub.backup" else source))
    jobs = Jobs(hub, Blobs(hub.database))
    assert [member.name for member in sorted(Roster(hub).members(), key=lambda m: m.name)] == ["a", "b", "c"]
    assert Credentials.read(stored / "d.invitation").authority == hub.authority.certificate.pem
    assert "finished" in {entry.event for entry in verified(hub.journal.entries())}
    assert [schedule.request.task for schedule in Schedules(hub, jobs, None).all()] == ["poi"]
    assert b"Training" in views.report_of(jobs, jobs.get(1))
    request, public = JobRequest(task="poi", epsilon=1, start_from=1), jobs.public(jobs.get(1))
    assert (
        assemble(hub).service.submissions.preview(request, public).model.epsilon > jobs.get(1).spent.epsilon
    )


def test_a_stored_coordinator_rotates_its_authority_and_waits_for_its_members_and_invitations(stored):
    hub, invitation = CoordinatorHome(stored / "coordinator"), Credentials.read(stored / "d.invitation")
    hub.database.run("UPDATE members SET expires = ?", time.time() + 60)
    rotation.begin(hub, by="test")
    assert CoordinatorHome(hub.folder).authorities.serving.certificate.pem == invitation.authority
    assert rotation.left_behind(hub) == ["a", "b", "c", "d"] and not list(hub.folder.glob("ca.*"))
    path = stored / "silo/credentials.json"
    before, after = Credentials.read(path), Credentials.update(path, authority=hub.authorities.pem)
    assert (after.format, after.key, len(Credentials.read(path).authorities)) == (2, before.key, 2)


@pytest.mark.parametrize("name", ["poi-private", "poi-published"])
def test_a_next_place_model_recommends(stored, name):
    requests = pd.DataFrame({"user_id": ["a-user-1"], "timestamp": ["2025-03-01T09:00:00Z"]})
    said = fedkg.load(stored / name).recommend(stored / "poi-data/silos/a.csv", requests, 10).columns()
    assert len(set(said["poi_id"])) == 10


def test_a_next_place_model_without_discovery_networks_offers_new_places(stored, tmp_path):
    requests = pd.DataFrame({"user_id": ["a-user-1"], "timestamp": ["2025-03-01T09:00:00Z"]})
    fedkg.load(stored / "poi-private").save(tmp_path / "again")
    first, again = (
        fedkg.load(folder).recommend(stored / "poi-data/silos/a.csv", requests, 5, new_only=True).places[0]
        for folder in (stored / "poi-private", tmp_path / "again")
    )
    assert first == again and [place.new and place.score > 0 for place in first] == [True] * 5


def test_a_stored_next_place_job_is_read_by_its_own_plan_and_never_run_again(stored):
    hub = CoordinatorHome(stored / "coordinator")
    jobs = Jobs(hub, Blobs(hub.database))
    spec, history = jobs.get(1).spec, jobs.history(1)
    assert [step.stage.name for step in spec.steps] == [record.stage for record in history]
    spec.check_versions(finished=True)
    with pytest.raises(fedkg.FedkgError, match="poi version 1"):
        spec.check_versions()


def test_a_next_place_model_scores_as_it_did_when_it_was_saved(stored):
    """Saved weights depend on the features' order and scales."""
    requests = pd.DataFrame({"user_id": ["a-user-1"], "timestamp": ["2025-03-01T09:00:00Z"]})
    result = fedkg.load(stored / "poi-private").recommend(stored / "poi-data/silos/a.csv", requests)
    expected = [
        0.208407,
        0.144718,
        0.094465,
        0.086626,
        0.057337,
        0.037911,
        0.021973,
        0.020982,
        0.019363,
        0.0187,
    ]
    assert result.columns()["score"] == pytest.approx(expected, rel=0.01, abs=1e-5)


def test_a_sales_model_forecasts(stored):
    model = fedkg.load(stored / "sales-private")
    columns = {name: 0 if kind == "number" else "a" for name, kind in model.kinds.items()}
    rows = pd.DataFrame(
        {"series_id": "x", "date": pd.date_range("2025-01-01", periods=63), "sales": 50, **columns}
    )
    assert np.all(
        np.abs(np.log(model.forecast(rows[:60], rows[60:].drop(columns="sales")).forecast / 50)) < 1.4
    )


def test_a_sales_model_forecasts_as_it_did_when_it_was_saved(stored, tmp_path):
    """The expected figures are those of release 0.1.0."""
    fedkg.load(stored / "sales-private").save(tmp_path / "saved again")
    for folder in stored / "sales-private", tmp_path / "saved again":
        model, day = fedkg.load(folder), np.arange(500)
        columns = {
            name: day % 9 // 7 * 3.0 if kind == "number" else "a" for name, kind in model.kinds.items()
        }
        sales = (40 + day % 7 * 5 + day % 11) * (day % 13 > 0) * (day > 20)
        dates = pd.date_range("2024-01-01", periods=500)
        rows = pd.DataFrame({"series_id": "x", "date": dates, "sales": sales, **columns})
        result = model.forecast(rows[:480], rows[480::8].drop(columns="sales"))
        expected = [[64.132, 68.647, 75.383], [54.191, 57.137, 63.424], [80.953, 88.186, 95.206]]
        np.testing.assert_allclose([result.forecast, result.lower, result.upper], expected, rtol=1e-4)
