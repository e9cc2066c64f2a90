"""A statistics job among real processes, on data that is registered for next places."""

import csv
import io

import pandas as pd
import pytest

from federations import QUICK, wait_for
from fedkg.errors import FedkgError
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.storage.archive import Passphrase
from fedkg_cli.federation import COORDINATOR
from fedkg_silo import answers, backup
from fedkg_silo.home import Home
from fedkg_silo.shared_model import stored_job

QUERIES = """
[[queries]]
name = "visitors"
measure = "users"
by = [{name = "COLUMN", edges = [48, 48.025, 48.05]}, {name = "timestamp", part = "weekday"}]
max_groups = 4
"""


@pytest.mark.promises
def test_statistics_need_consent_spend_the_same_budget_and_leave_the_models_alone(federation, tmp_path):
    federation.set_up("abc")
    trained = federation.finish(federation.submit(*QUICK, "--rounds", 1))
    silo = federation.silo("a")
    wait_for(lambda: silo.registry.now().dataset("poi").measured_job)
    before = silo.registry.now().dataset("poi"), stored_job(silo, "poi")

    def submit(column, *options):
        (file := tmp_path / "queries.toml").write_text(QUERIES.replace("COLUMN", column))
        words = "admin", "submit", "statistics", "--dataset", "poi", "--settings", file, *options
        return federation.listed(COORDINATOR, *words)

    def refused(number, words):
        job = federation.wait_for_job(number, lambda job: words in job.why)
        assert job.steps_done == 0 and len(silo.ledger.accounts()) == 1

    [expected] = submit("latitude", "--dry-run")["expected_errors"]
    with pytest.raises(FedkgError, match="--groups"):
        submit("latitude", "--groups", 2)
    misspelt = submit("lattitude")["number"]
    refused(misspelt, "query_datasets")
    for name in "abc":
        policy = federation.silo(name).policy_path
        policy.write_text(policy.read_text().replace("# query_datasets =", 'query_datasets = ["poi"]'))
    refused(misspelt, "lacks a column")
    federation.admin("cancel", misspelt)

    number = submit("latitude")["number"]
    assert federation.finish(number).epsilon_spent == pytest.approx(4, abs=1e-3)
    federation.admin("report", number, "--out", tmp_path / "job.html", "--csv", tmp_path / "job.csv")
    released = list(csv.DictReader(io.StringIO((tmp_path / "job.csv").read_text())))
    assert len(released) == 14 and "own" not in released[0] and "<svg" in (tmp_path / "job.html").read_text()
    assert f"±{float(released[0]['high']) - float(released[0]['estimate']):.3g} users" in expected

    wait_for(lambda: answers.stored(silo))
    own = pd.read_csv(io.StringIO(federation.run("a", "silo", "answer", "--report", tmp_path / "own.html")))
    assert own.estimate.tolist() == pytest.approx([float(row["estimate"]) for row in released])
    visits = pd.read_csv(federation.data / "silos/a.csv")
    south = visits.latitude.lt(48.025).map({True: "[48, 48.025)", False: "[48.025, 48.05]"})
    users = visits.groupby([south, pd.to_datetime(visits.timestamp).dt.day_name()]).user_id.nunique()
    assert own.own.tolist() == [users.get(key, 0) for key in zip(own.latitude, own.weekday, strict=True)]
    assert own.own.sum() > 14 and "this silo" in (tmp_path / "own.html").read_text()

    assert (silo.registry.now().dataset("poi"), stored_job(silo, "poi")) == before
    budget = federation.listed("a", "silo", "budget")
    both = epsilon_of(cost_of(trained.epsilon_spent, 1e-6) + cost_of(4, 1e-6), 1e-6)
    assert budget[0]["epsilon_spent"] == pytest.approx(both, abs=0.01)

    passphrase = Passphrase("a phrase for the test")
    backup.back_up(silo, tmp_path / "backup", passphrase)
    backup.restore(tmp_path / "backup", tmp_path / "restored", passphrase)
    assert list(answers.stored(Home(tmp_path / "restored"))) == [number]
