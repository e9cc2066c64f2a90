"""A job outlasts a move to another machine and address, and a new certificate authority."""

import shutil
from functools import partial

import pytest

from faults import slow_while
from federations import QUICK, wait_for
from fedkg.errors import FedkgError
from fedkg_cli.federation import COORDINATOR
from fedkg_coordinator.home import Home
from stand_ins import set_policy

pytestmark = pytest.mark.operations


def test_a_running_job_finishes_although_the_coordinator_moves_and_its_authority_rotates(
    federation, start_proxy, tmp_path
):
    old_address, new_address = federation.address, federation.free_address()
    (slow := tmp_path / "slow").touch()
    federation.faults["a"] = partial(slow_while, slow)
    federation.set_up("abc", start=False)
    set_policy(federation.silo("b"), follow_moves_to=["127.0.0.1:*"])
    set_policy(federation.silo("c"), proxy=start_proxy(old_address, new_address))
    for name in "abc":
        federation.start(name)
    agents = {name: federation.services[name].pid for name in "abc"}
    federation.admin("invite", "office", "--role=admin", "--out", tmp_path / "office.invitation")
    federation.run("office", "admin", "join", tmp_path / "office.invitation")
    number = federation.submit("--rounds", 60, *QUICK)
    watching = federation.spawn("office", ["admin", "watch"])
    federation.wait_for_job(number, lambda job: job.steps_done > 3)
    old_authority = federation.silo("a").credentials().authority

    def status():
        return federation.listed(COORDINATOR, "coordinator", "status")

    federation.run(COORDINATOR, "coordinator", "move", new_address)
    federation.run_all([(name, ["silo", "move", new_address]) for name in "ac"])
    federation.run("office", "admin", "move", new_address)
    wait_for(lambda: not status()["yet_to_approve"], pause=2)
    assert federation.stop(COORDINATOR) == 0
    federation.run(COORDINATOR, "coordinator", "hand-over", tmp_path / "hub.move")
    with pytest.raises(FedkgError, match="was handed over"):
        federation.run(COORDINATOR, "coordinator", "run")
    old_machine = shutil.move(federation.home(COORDINATOR), tmp_path / "old-machine")
    key = old_machine / "backup.key"
    federation.run(COORDINATOR, "coordinator", "restore", tmp_path / "hub.move", "--passphrase-file", key)
    federation.start(COORDINATOR)
    moved_at = federation.job(number).steps_done
    federation.wait_for_job(number, lambda job: job.steps_done > moved_at + 2)

    federation.run(COORDINATOR, "coordinator", "rotate")
    wait_for(lambda: not status()["rotating"], pause=2)
    new_authority = Home(federation.home(COORDINATOR) / "coordinator").authorities.pem
    wait_for(lambda: all(federation.silo(n).credentials().authority == new_authority for n in "abc"), pause=1)
    assert federation.job(number).state == "running" and new_authority != old_authority
    slow.unlink()

    job = federation.finish(number)
    assert job.steps_lost == 0 and {each.steps for each in job.attendance} == {job.steps}
    assert watching.wait(60) == 0
    for name in "abc":
        assert federation.services[name].pid == agents[name]
        assert federation.silo(name).credentials().address == new_address
        assert len(federation.events(name, "release")) == job.steps
    assert f"CONNECT {new_address}" in (tmp_path / "tinyproxy.log").read_text()
    federation.run("office", "admin", "audit")
