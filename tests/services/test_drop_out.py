import signal

import pytest

from federations import wait_for
from fedkg_silo.budget import budgets

SILOS = "abcde"


@pytest.mark.promises
def test_a_job_finishes_when_one_of_five_silos_is_killed_half_way(federation):
    federation.set_up(SILOS)
    wait_for(lambda: all(silo["connected"] for silo in federation.listed("", "admin", "silos")))
    number = federation.submit("--deadline", 10)
    half = federation.job(number).steps // 2
    victim = federation.silo("c").ledger
    wait_for(lambda: any(account.next_step >= half for account in victim.accounts().values()))
    federation.stop("c", signal.SIGKILL)

    job = federation.finish(number)
    steps = {each.silo: each.steps for each in job.attendance}
    assert job.steps_lost == 1
    assert steps.pop("c") < job.steps - 1 and set(steps.values()) == {job.steps - 1}
    assert [release["members"] for release in federation.events("a", "release")][:: job.steps - 1] == [5, 4]
    for name in "abde":
        silo = federation.silo(name)
        wait_for(lambda silo=silo: silo.registry.now().dataset(None).version, "a personal model")
        assert budgets(silo)[0].epsilon_spent == pytest.approx(4)
    assert federation.stop("a") == federation.stop("") == 0
