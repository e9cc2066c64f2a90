"""`fedkg audit` plays a hostile coordinator against a silo's admission, and notices a missing check."""

import json
import socket
import sys
from functools import partial
from types import SimpleNamespace

import pytest

from federations import write_town
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.privacy.guarantee import Guarantee
from fedkg_cli.main import main
from fedkg_silo import admission, audit
from fedkg_silo.policy import Policy

pytestmark = pytest.mark.promises


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return write_town(tmp_path_factory.mktemp("town"), "a")


def test_the_default_policy_passes_the_admission_audit_with_no_socket(town, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    found = audit.audit_admission("poi", town)
    assert (found.colluders, found.cohort, found.groups, found.jobs_a_day) == (3, 5, 10, 50)
    assert found.epsilon == pytest.approx(4) and not found.faults


def test_the_audit_catches_missing_bounds_on_groups_and_jobs(town, monkeypatch):
    monkeypatch.setattr(audit, "Policy", partial(Policy, max_groups=1000, jobs_per_day=1000))
    assert audit.audit_admission("poi", town).faults == [
        "the silo accepts too many groups",
        "the silo accepts too many jobs a day",
    ]


def test_the_audit_exits_with_3_without_the_floor_on_c(town, monkeypatch, capsys):
    monkeypatch.setattr(admission, "least_colluders", lambda _: 1)
    claimed = Guarantee(epsilon=4, delta=1e-6, unit="one user", colluders=1)
    # The attacks on releases have tests of their own, and take far longer.
    passed = SimpleNamespace(claimed=claimed, faults=[])
    monkeypatch.setattr("fedkg.audit.audit", lambda *_, **__: passed)
    monkeypatch.setattr(sys, "argv", ["fedkg", "audit", "--data", str(town), "--json"])
    with pytest.raises(SystemExit) as stopped:
        main()
    printed = json.loads(capsys.readouterr().out)
    assert stopped.value.code == 3
    assert (printed["admission"]["colluders"], printed["admission"]["cohort"]) == (1, 4)
    assert printed["admission"]["epsilon"] == pytest.approx(epsilon_of(3 * cost_of(4, 1e-6), 1e-6))
