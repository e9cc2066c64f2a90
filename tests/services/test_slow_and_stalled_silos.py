"""Slow, stalled and dead members, as real processes. Only the time scale differs from the defaults."""

import signal
import time
from functools import partial

import pytest

import faults
from federations import QUICK, Federation, wait_for
from fedkg_cli.federation import COORDINATOR
from monitoring.web import fetch

pytestmark = pytest.mark.promises

DEADLINE_S = 3
JOB = ("--deadline", DEADLINE_S, "--least-cohort=4", "--rounds=2", "--set=steps=3", *QUICK)


@pytest.fixture(scope="module")
def shared_federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("slow")) as federation:
        federation.faults[COORDINATOR] = partial(faults.impatient, 3)
        federation.faults |= dict.fromkeys("abd", faults.skip_refits)
        yield federation.set_up("abcd")


@pytest.fixture
def silos(shared_federation):
    """Only c is ever at fault, and `JOB` cannot do without it."""
    yield shared_federation
    for job in shared_federation.listed(COORDINATOR, "admin", "jobs"):
        if job["state"] not in ("finished", "cancelled"):
            shared_federation.admin("cancel", job["number"])


def restart_c(federation, fault=None):
    if "c" in federation.services:
        (process := federation.services.pop("c")).kill()
        process.wait()
    federation.faults["c"], before = fault, federation.log("c").read_text().count('"connected"')
    federation.start("c")
    wait_for(lambda: federation.log("c").read_text().count('"connected"') > before)


def until(federation, number, condition):
    """Unlike `wait_for_job`, this lets a service end."""
    return wait_for(lambda: condition(job := federation.job(number)) and job, f"job {number}", pause=0.2)


def paused(job):
    return job.state == "paused"


def releases(federation, name):
    return len(federation.events(name, "release"))


def test_a_silo_twenty_times_slower_than_the_others_loses_no_step(silos):
    longer = dict.fromkeys(["proposal", "prepare", "step"], DEADLINE_S + 1)
    restart_c(silos, partial(faults.slow, 20, longer))
    silos.stop(COORDINATOR)
    impatient = silos.faults.pop(COORDINATOR)
    silos.start(COORDINATOR)
    job = silos.finish(silos.submit(*JOB))
    assert (job.steps_lost, job.lost_share) == (0, 0)
    assert {(each.silo, each.steps) for each in job.attendance} == {(name, job.steps) for name in "abcd"}
    silos.stop(COORDINATOR)
    silos.faults[COORDINATOR] = impatient
    silos.start(COORDINATOR)


@pytest.mark.parametrize(
    ("fault", "why", "lost"),
    [
        (partial(faults.stall, "prepare"), "c: it sends signs of life, but did not answer", 0),
        (partial(faults.stall, "step"), "c: it sends signs of life, but did not answer", 1),
        (partial(faults.die, "step", 2), "c: it is not connected", 1),
    ],
    ids=["stalls before it is ready", "stalls once it is ready", "dies"],
)
def test_a_dead_or_stalled_silo_costs_at_most_a_step_before_the_job_pauses_and_names_it(
    silos, fault, why, lost
):
    restart_c(silos, fault)
    before, number = releases(silos, "a"), silos.submit(*JOB)
    job = until(silos, number, paused)
    assert why in job.why and job.steps_lost == lost and job.lost_share <= 0.1
    assert releases(silos, "a") - before == job.steps_done
    assert 'fedkg_job_paused_itself{dataset="poi"} 1' in fetch(silos.metrics[COORDINATOR], "/metrics")

    restart_c(silos)
    silos.admin("resume", number)
    assert silos.finish(number).steps_lost == lost


def test_a_dead_member_pauses_the_job_even_if_the_coordinator_restarts_meanwhile(silos):
    restart_c(silos, partial(faults.die, "step", 2))
    number = silos.submit(*JOB)
    silos.services.pop("c").wait()
    silos.stop(COORDINATOR, signal.SIGKILL)
    silos.start(COORDINATOR)
    silos.admin("jobs")
    assert "c: it is not connected" in until(silos, number, paused).why


def test_the_others_go_on_without_a_stalled_silo_and_wait_for_it_only_once(silos):
    restart_c(silos, partial(faults.stall, "prepare"))
    for deadline in DEADLINE_S, 3600:
        job = silos.finish(silos.submit(*JOB, "--least-cohort=3", "--deadline", deadline))
        c = next(each for each in job.attendance if each.silo == "c")
        assert (job.steps_lost, c.steps) == (0, 0) and "did not answer within the work limit" in c.absence


def test_a_long_wait_is_shown_and_ends_promptly_on_pause_cancel_or_sigterm(silos):
    restart_c(silos, partial(faults.stall, "proposal"))
    number = silos.submit(*JOB, "--deadline=3600")
    until(silos, number, lambda job: job.waits)
    assert "for c, which is working" in silos.admin("jobs")
    watch = silos.spawn(COORDINATOR, ["admin", "watch", number])
    assert any("for c, which is working" in line for line in watch.stderr)
    watch.kill()
    silos.admin("pause", number)
    until(silos, number, lambda job: not job.waits)
    assert silos.stop("c") == 0

    restart_c(silos, partial(faults.stall, "step"))
    silos.admin("resume", number)
    until(silos, number, lambda job: job.state == "running" and job.waits)
    silos.admin("cancel", number)
    assert until(silos, number, lambda job: job.steps_lost).lost_share > 0

    number = silos.submit(*JOB, "--deadline=3600")
    until(silos, number, lambda job: job.waits)
    began = time.monotonic()
    assert silos.stop(COORDINATOR) == 0 and time.monotonic() - began < 8
    silos.start(COORDINATOR)


def test_a_coordinator_that_stalls_for_longer_than_the_deadline_blames_no_silo(silos):
    restart_c(silos, partial(faults.slow, 1, {"step": 2}))
    before, number = releases(silos, "a"), silos.submit(*JOB)
    wait_for(lambda: releases(silos, "a") > before)
    silos.services[COORDINATOR].send_signal(signal.SIGSTOP)
    time.sleep(2 * DEADLINE_S)
    silos.services[COORDINATOR].send_signal(signal.SIGCONT)
    job = silos.finish(number)
    assert job.steps_lost == 0 and not any(each.absence for each in job.attendance)


def test_a_silo_that_runs_out_of_memory_says_so_and_pauses_the_job_at_no_cost(silos):
    restart_c(silos, faults.run_out_of_memory)
    before, number = releases(silos, "a"), silos.submit(*JOB, "--deadline=60")

    def restarted_until_paused(job):
        if silos.services["c"].poll() is not None:
            assert "ran out of memory" in silos.log("c").read_text().splitlines()[-1]
            silos.start("c")
        return paused(job)

    job = until(silos, number, restarted_until_paused)
    assert "c: it restarted" in job.why and job.steps_done == 0 and releases(silos, "a") == before
    assert "counts as zero" not in silos.log("c").read_text()
