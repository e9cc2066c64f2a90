"""Real silos under the default policy, and a coordinator that crafts the state to aim at one user."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedkg.privacy.clipping import whole_clip
from fedkg.privacy.population import Population
from fedkg.task.stage import METER_WEIGHT
from fedkg.tasks.poi.common.state_keys import COUNTS, POPULARITY, UNITS, WEIGHTS
from fedkg.transport.messages import params_to_wire
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import repeats
from stand_ins import StandInCoordinator

pytestmark = pytest.mark.promises


def steps_of(hub, stage):
    return [step for step in hub.job.spec.steps if step.stage.name == stage]


@pytest.fixture
def sums(monkeypatch):
    """Every un-noised sum that a silo makes."""
    made, clipped_sum = [], Population.clipped_sum
    monkeypatch.setattr(
        Population, "clipped_sum", lambda *given: made.append(clipped_sum(*given)) or made[-1]
    )
    return made


@pytest.mark.parametrize("stage", ["discovery", "recommender"])
def test_a_user_who_is_sampled_first_fills_no_cache_for_the_others(tmp_path, sums, stage):
    hub = StandInCoordinator(tmp_path, "abc", users=20)
    hub.plan(epsilon=1, groups=2)
    hub.form()
    first = {**hub.snapshot.state, POPULARITY: torch.ones(40)}
    later = {**first, POPULARITY: torch.arange(40.0) ** 3, COUNTS: torch.full_like(first[COUNTS], 1e9)}
    home, path = hub.homes["a"], hub.data / "silos/a.csv"
    header, *rows = path.read_text().splitlines(keepends=True)
    steps = steps_of(hub, stage)[:2]
    users = hub.job.units(hub.job.task.read(path))

    def run(units):
        population = hub.job.population(units, secret=home.job_secret(hub.hash))
        states = zip(steps, (first, later), strict=True)
        return [
            population.clipped_sum(s, state, s.stage.query(hub.job.context, state)) for s, state in states
        ]

    in_first_group = [users.ids[n] for n in range(len(users)) if run(users.take([n]))[0].any()]
    everyone = run(users)
    # The silo itself, without any user of the first group: the second's sum must not notice.
    path.write_text(header + "".join(row for row in rows if row.partition(",")[0] not in in_first_group))
    hub.restart("a")
    hub.form()
    for step, state in zip(steps, (first, later), strict=True):
        assert hub.step("a", step.index, state).HasField("release")
    assert not sums[-2].any() and np.array_equal(sums[-1], everyone[1])
    assert np.linalg.norm(everyone[1]) > whole_clip(steps[1].stage.clip)


def test_nothing_that_the_coordinator_chooses_decides_who_is_sampled(tmp_path, sums):
    """Three silos hold the same users and get the same job, yet draw different samples."""
    hub = StandInCoordinator(tmp_path, "abc", users=40)
    for name in "bc":
        (hub.data / f"silos/{name}.csv").write_bytes((hub.data / "silos/a.csv").read_bytes())
    hub.form()
    step = steps_of(hub, "recommender")[0]
    half = {**hub.snapshot.state, UNITS: torch.tensor(40_000.0)}
    for name in "abc":
        assert hub.step(name, step.index, half).HasField("release")
    assert len({each.tobytes() for each in sums}) == 3
    assert all(0 < each[-3] / (METER_WEIGHT * step.stage.clip) < 39 for each in sums)


@pytest.mark.parametrize(("name", "value"), [(COUNTS, 3e38), (POPULARITY, -1.0), (WEIGHTS, 2.0**40)])
def test_a_state_outside_the_tasks_bounds_is_refused_and_an_honest_coordinator_stays_within(
    tmp_path, name, value
):
    hub = StandInCoordinator(tmp_path, "abc")
    hub.form()
    state = {**hub.snapshot.state, name: torch.full_like(hub.snapshot.state[name], value)}
    assert hub.step("a", 0, state).refused == wire.BAD_MODEL
    assert hub.step("a", 0, hub.job.bounds.clamp(state, unless_in={})).HasField("release")


def test_a_coordinator_cannot_have_the_data_read_again_and_again_by_switching_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "MAX_REPEATS_PER_DAY", 3)
    hub, jobs = StandInCoordinator(tmp_path, "abc"), []
    for _ in range(2):
        hub.plan(epsilon=1)
        jobs.append(wire.Proposal(spec=hub.text, members=hub.keys("abc")))
    answers = [hub.ask("a", proposal=jobs[turn % 2]) for turn in range(7)]
    # The job in hand needs no reading, so it goes on.
    assert [each.HasField("offer") for each in answers] == [True] * 5 + [False, True]
    assert answers[5].refused == wire.TOO_MANY_JOBS
    tomorrow = time.monotonic() + 86_400
    monkeypatch.setattr(repeats, "time", SimpleNamespace(monotonic=lambda: tomorrow))
    assert hub.ask("a", proposal=jobs[1]).HasField("offer")


def test_a_coordinator_cannot_have_users_encoded_again_and_again_by_switching_stages(tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "MAX_REPEATS_PER_DAY", 3)
    hub, ready = StandInCoordinator(tmp_path, "abc"), []
    hub.form()
    ahead = wire.Step(
        job=hub.hash,
        params=params_to_wire(hub.params(steps_of(hub, "recommender")[0].index)),
        model=hub.model(),
    )
    for index in range(4):
        assert hub.step("a", index).HasField("release")
        ready.append(hub.ask("a", prepare=ahead).HasField("accepted"))
    assert ready == [True, True, False, False]
