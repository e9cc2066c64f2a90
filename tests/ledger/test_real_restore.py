"""Backing up, restoring and cloning a silo, with real processes."""

import pytest

from federations import QUICK, wait_for

pytestmark = pytest.mark.promises


def test_a_silo_is_backed_up_while_it_runs_and_its_restored_copy_runs_only_alone(federation):
    federation.set_up("abc")
    file, job = federation.folder / "a.backup", ("--rounds=1", "--set", "steps=2", *QUICK)
    wait_for(lambda: all(silo["connected"] for silo in federation.listed("", "admin", "silos")))
    federation.run("a", "silo", "backup", file)
    federation.finish(federation.submit(*job))
    [first] = federation.silo("a").ledger.accounts().values()
    federation.run("copy", "silo", "restore", file)

    federation.start("copy")
    assert federation.services["copy"].wait(120) == 3
    assert "already running as the silo a" in federation.log("copy").read_text()
    assert federation.stop("a") == 0

    federation.start("copy")
    second = federation.finish(federation.submit(*job))
    assert second.steps_lost == 0
    assert [charge.cost for charge in federation.silo("copy").ledger.charges()] == [first.reserved]
    assert "is charged what it forgot" in federation.log("copy").read_text()
    assert "was restored" in federation.run("copy", "silo", "doctor")
