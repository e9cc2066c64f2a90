"""The runs that take minutes."""

import random
import signal
import time
import urllib.request
from statistics import median

import pytest
from prometheus_client.parser import text_string_to_metric_families

from federations import QUICK, wait_for
from fedkg import load
from fedkg_cli.federation import COORDINATOR
from fedkg_coordinator.blobs import Blobs
from fedkg_coordinator.home import Home
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.states import JobState
from fedkg_silo.versions import Versions

pytestmark = [pytest.mark.operations, pytest.mark.soak]

SILOS, KILLS = "abcd", 100


def test_a_hundred_kills_in_every_phase_lose_at_most_a_step_each(federation):
    federation.set_up(SILOS)
    home = Home(federation.home(COORDINATOR) / "coordinator")
    store, rng = Jobs(home, Blobs(home.database)), random.Random(0)
    cancelled = federation.submit("--rounds", 100, "--deadline", 60)
    federation.wait_for_job(cancelled, lambda job: job.steps_done > 2)
    federation.admin("cancel", cancelled)
    committed, stages, kills = {}, set(), {}

    def kill(number):
        victim = COORDINATOR if rng.random() < 0.4 else rng.choice(SILOS)
        committed[number] = store.history(number)
        stages.add(committed[number][-1].stage if committed[number] else "before the first step")
        federation.stop(victim, signal.SIGKILL)
        federation.start(victim)
        kills[number] = kills.get(number, 0) + 1

    def advanced(number, steps):
        federation.check()
        if store.get(number).paused_itself:
            federation.admin("resume", number)
        history, before = store.history(number), committed.get(number, [])
        assert history[: len(before)] == before, "a committed step was lost"
        return (
            store.get(number).state == JobState.FINISHED
            or sum(not s.lost for s in history[len(before) :]) >= steps
        )

    while sum(kills.values()) < KILLS:
        number = federation.submit("--deadline", 60)
        kill(number)
        while store.get(number).state != JobState.FINISHED and sum(kills.values()) < KILLS:
            lost, killed = store.get(number).lost, 1
            # A second kill soon after lands in the start-up, or while the cohort forms again.
            for _ in range(rng.choice([0, 0, 1])):
                time.sleep(rng.uniform(0, 1.5))
                kill(number)
                killed += 1
            wait_for(lambda n=number, steps=rng.randint(2, 6): advanced(n, steps))  # noqa: B008
            assert store.get(number).lost - lost <= killed
            time.sleep(rng.uniform(0, 0.1))
            kill(number)
        wait_for(lambda n=number: advanced(n, 10**6))
        # And while the silos fetch the result and fit their personal models.
        time.sleep(rng.uniform(0, 1))
        kill(number)

    assert stages >= {step.stage.name for step in store.get(number).spec.steps}
    assert all(store.get(n).state == JobState.FINISHED and store.get(n).lost <= kills[n] for n in kills)
    assert store.get(cancelled).state == JobState.CANCELLED
    for name in SILOS:
        silo, last = federation.silo(name), store.get(number).hash.hex()
        wait_for(lambda silo=silo, last=last: silo.registry.now().dataset(None).fitted_job == last)
        assert load(Versions(silo, "poi").in_use())
        for job in store.in_states(JobState):
            account = silo.ledger.accounts()[job.hash]
            summed = next(steps for member, steps, _ in store.attendance(job.number) if member == name)
            assert summed <= account.releases <= job.next_step and not account.open
            assert account.spent <= account.reserved
    lost = sum(store.get(number).lost for number in kills)
    print(f"{sum(kills.values())} kills over {len(kills)} jobs lost {lost} steps")


def resident_bytes(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
        return next(f.samples[0].value for f in families if f.name == "process_resident_memory_bytes")


def test_memory_stays_flat_over_ten_thousand_steps(federation):
    federation.set_up("ab", policy=["least_cohort=2"])
    number = federation.submit("--least-cohort", 2, "--rounds", 200, "--set", "steps=51", *QUICK)
    samples = {name: [] for name in federation.services}
    while (job := federation.job(number)).steps_done < 10_000:
        federation.check()
        assert job.state in ("queued", "waiting", "running")
        for name in samples if job.steps_done > 500 else ():
            samples[name].append(resident_bytes(federation.metrics[name]))
        time.sleep(5)
    assert federation.finish(number).steps_lost == 0
    for name, sizes in samples.items():
        warm = median(sizes[:3])
        print(
            f"{name or 'coordinator'}: {warm / 1e6:.0f} MB after warm-up, at most {max(sizes) / 1e6:.0f} MB"
        )
        assert max(sizes) < 1.1 * warm
