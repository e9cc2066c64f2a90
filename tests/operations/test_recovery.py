"""Backups, full disks and clashes between two services, with real processes."""

import resource
import shutil
import signal

import pytest

from federations import QUICK, wait_for
from fedkg.errors import FedkgError
from fedkg_cli.federation import COORDINATOR

pytestmark = pytest.mark.operations


def test_after_a_restore_nothing_goes_on_by_itself_and_steps_resume_past_the_silos(federation, tmp_path):
    federation.set_up("abcd")
    number = federation.submit("--rounds", 80, *QUICK)
    federation.wait_for_job(number, lambda job: job.steps_done > 3)
    federation.run(COORDINATOR, "coordinator", "backup", tmp_path / "backup")
    later = federation.job(number).steps_done + 10
    federation.wait_for_job(number, lambda job: job.steps_done > later)
    federation.stop(COORDINATOR, signal.SIGKILL)
    shutil.rmtree(federation.home(COORDINATOR) / "coordinator")

    federation.run(COORDINATOR, "coordinator", "restore", tmp_path / "backup")
    federation.start(COORDINATOR)
    restored = federation.job(number)
    assert restored.state == "paused" and restored.steps_done < later
    members = federation.listed(COORDINATOR, "admin", "silos")
    assert {(member["standing"], member["connected"]) for member in members} == {("unconfirmed", False)}
    released = len(federation.events("d", "release"))
    federation.admin("approve", *"abc")
    federation.admin("resume", number)
    job = federation.finish(number)
    assert job.steps_lost >= later - restored.steps_done
    assert [release["step"] for release in federation.events("a", "release")][-1] == job.steps - 1
    assert len(federation.events("d", "release")) <= released + 1


@pytest.mark.parametrize("victim", [COORDINATOR, "a"], ids=["coordinator", "silo"])
def test_a_full_disk_stops_a_service_with_a_clear_message_and_damages_nothing(federation, victim):
    federation.set_up("abc")
    number = federation.submit("--rounds", 30, *QUICK)
    federation.wait_for_job(number, lambda job: job.steps_done > 3)
    process = federation.services.pop(victim)
    # Room for the log's last lines, and none for the database.
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (16_000, 16_000))
    assert process.wait(120) == 5
    last = federation.log(victim).read_text().splitlines()[-1]
    assert last.startswith("error: cannot use the") and "disk" in last
    federation.start(victim)
    job = federation.finish(number)
    assert job.steps_lost <= 1 and len(federation.events("a", "release")) >= job.steps - 1
    federation.run("a", "silo", "audit")
    federation.admin("audit")


def test_neither_a_folder_nor_a_port_can_be_used_twice(federation):
    federation.set_up("a")
    wait_for(lambda: '"started"' in federation.log("a").read_text())
    for name, side in (COORDINATOR, "coordinator"), ("a", "silo"):
        with pytest.raises(FedkgError, match="already running"):
            federation.run(name, side, "run", "--metrics", federation.free_address())
    federation.run("rival", "coordinator", "init", "--address", federation.address)
    with pytest.raises(FedkgError, match="port in use"):
        federation.run("rival", "coordinator", "run", "--metrics", federation.free_address())
