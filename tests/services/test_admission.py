"""What a silo's default policy accepts from a hostile coordinator, and what a tightened one stops."""

from datetime import datetime, timedelta

import pytest

from fedkg_crypto.identity import IdentityKey
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import joining, ledger
from fedkg_silo.policy import Policy
from stand_ins import StandInCoordinator, set_policy

pytestmark = pytest.mark.promises


@pytest.fixture
def hub(tmp_path):
    return StandInCoordinator(tmp_path, "abc")


def trust_more(home, count):
    fingerprints = [IdentityKey.generate().identity.fingerprint for _ in range(count)]
    joining.change_trust(home, fingerprints, remove=False)


def test_a_silo_refuses_a_c_that_a_third_of_its_own_roster_would_defeat(hub):
    home = hub.homes["a"]
    # As the first release wrote it.
    home.policy_path.write_text("format = 1\nepsilon_total = 100\nleast_colluders = 1\n")
    for roster in range(4, 14):
        trust_more(home, 1)
        third = max(count for count in range(roster) if 3 * count <= roster)
        assert hub.silos["a"].status().least_colluders == third
        for colluders in range(1, third + 1):
            hub.plan(colluders=colluders)
            assert hub.offer("a").refused == (0 if colluders == third else wire.TOO_FEW_COLLUDERS)


def test_a_roster_that_outgrows_an_open_jobs_c_stops_it_at_the_next_step(hub):
    hub.form()
    assert hub.step("a", 0).HasField("release")
    trust_more(hub.homes["a"], 3)
    assert hub.step("a", 1).refused == wire.TOO_FEW_COLLUDERS


def test_a_tightened_policy_stops_an_open_job_at_its_next_step(hub):
    home = hub.homes["a"]
    hub.offer("a")
    hub.end("a")
    hub.plan(groups=2)
    hub.form()
    assert hub.step("a", 0).HasField("release")
    for change, reason in [
        ({"epsilon_total": 1}, wire.OVER_TOTAL_CAP),
        ({"epsilon_per_job": 1}, wire.OVER_JOB_CAP),
        ({"delta": 1e-9}, wire.OVER_JOB_CAP),
        ({"least_colluders": 2}, wire.TOO_FEW_COLLUDERS),
        ({"least_cohort": 4}, wire.COHORT_TOO_SMALL),
        ({"max_groups": 1}, wire.TOO_MANY_GROUPS),
        ({"max_steps": 1}, wire.TOO_MANY_STEPS),
        ({"jobs_per_day": 1}, wire.TOO_MANY_JOBS),
        ({"tasks": []}, wire.NOT_ON_OFFER),
        ({"datasets": []}, wire.NOT_ON_OFFER),
        ({"hours": []}, wire.OUTSIDE_HOURS),
        ({"approve_jobs": True}, wire.AWAITING_APPROVAL),
    ]:
        home.policy_path.write_text(Policy(**change).to_toml())
        assert hub.step("a", 1).refused == reason
    home.policy_path.write_text(Policy().to_toml())
    assert hub.step("a", 1).HasField("release")


def test_the_default_policy_bounds_the_groups(hub):
    for groups, reason in (10, 0), (11, wire.TOO_MANY_GROUPS), (1000, wire.TOO_MANY_GROUPS):
        hub.plan(groups=groups)
        assert hub.offer("a").refused == reason


@pytest.mark.parametrize("approve_jobs", [False, True])
def test_the_default_policy_bounds_the_jobs_a_day_by_the_silos_own_log(hub, monkeypatch, approve_jobs):
    set_policy(hub.homes["a"], approve_jobs=approve_jobs)
    usual = wire.AWAITING_APPROVAL if approve_jobs else 0
    for _ in range(50):
        hub.plan()
        assert hub.offer("a").refused == hub.offer("a").refused == usual
        hub.end("a")
    hub.restart("a")
    head = hub.homes["a"].journal.head()
    hub.plan()
    assert hub.offer("a").refused == wire.TOO_MANY_JOBS
    assert hub.homes["a"].journal.head() == head

    class Tomorrow(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days=1)

    monkeypatch.setattr(ledger, "datetime", Tomorrow)
    assert hub.offer("a").refused == usual


def test_a_job_from_protocol_1_goes_on_unless_it_has_groups(hub):
    hub.plan(protocol=1)
    hub.form()
    assert hub.step("a", 0).HasField("release")
    hub.plan(protocol=1, groups=2)
    assert hub.offer("a").refused == wire.VERSION
