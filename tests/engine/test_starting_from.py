"""Jobs that start from earlier ones, on synthetic data with seeded noise."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from fedkg.engine import information
from fedkg.engine.history import StepRecord
from fedkg.engine.job import Job
from fedkg.engine.planning import plan_job
from fedkg.engine.spec import JobRequest
from fedkg.privacy.accounting import cost_of
from fedkg.privacy.clipping import read_total
from fedkg.task.optimisers import step_scale
from fedkg.task.pooling import Estimate
from fedkg.task.registry import get_task
from fedkg.task.stage import Total
from fedkg.tasks.poi.common.state_keys import COUNTS, DEVIATION, UNITS, WEIGHTS
from fedkg.tasks.poi.common.statistics import COLUMNS
from fedkg.tasks.poi.stgan import homes
from fedkg.tasks.poi.stgan.spatial_index import CELLS, spatial_index_of
from fedkg.tasks.sales.config import PRIOR_MEAN

POI = get_task("poi")


def run(job, earlier, signal, *, units, seed=0, stages=None):
    """The finished job. `signal(step, query, state)` is a step's true sum, or None for a lost step."""
    rng, state, history = np.random.default_rng(seed), job.start(earlier).state, []
    for step in job.spec.steps:
        if stages and step.stage.name not in stages:
            continue
        query, clip, total = step.stage.query(job.context, state), step.stage.clip, None
        if (vector := signal(step, query, state)) is not None:
            deviation = clip / (job.spec.cost * step.share) ** 0.5
            summed = np.r_[vector, units * 0.15 * clip, 0, 0]
            total = read_total(query, summed + rng.normal(0, deviation, len(summed)), clip, deviation)
        state = information.with_step_scale(job.spec, step, state, total)
        state = step.stage.apply_update(job.context, step, state, total)
        metrics = {"units": total.units} if total else {}
        history.append(StepRecord(step.index, step.stage.name, step.round, total is None, metrics))
    return job.as_earlier(state, history)


def nothing(step, query, state):
    return np.zeros(getattr(query, "size", 0) or sum(p.numel() for p in query.module.parameters()))


def as_release_1_stored_it(earlier):
    kept = {name: t for name, t in earlier.state.items() if "_estimate." not in name}
    return replace(
        earlier, state={name: t for name, t in kept.items() if name != "coordinator.homes.deviation"}
    )


def catalog(numbers):
    numbers = np.array(numbers)
    columns = {"latitude": 48 + numbers % 20 / 100, "longitude": 2 + numbers // 20 / 100}
    kinds = np.where(numbers >= 1000, "arcade", np.where(numbers % 2, "cafe", "park"))
    return pd.DataFrame({"poi_id": [f"p{n}" for n in numbers], "category": kinds, **columns})


def poi_job(numbers=range(400), epsilon=1, **settings):
    return plan_job(POI, [None] * 3, catalog(numbers), settings={"rounds": 1} | settings, epsilon=epsilon)


def sales_job(epsilon):
    request = JobRequest(task="sales", epsilon=epsilon, settings={"rounds": 3})
    return Job(request.fix(number=0, cost=cost_of(epsilon, 1e-6), public=b"", roster_size=3), b"")


def visitors(job):
    """Place p7 has 500 visitors, cafes have 300 in each column, and everyone lives at p7."""
    places = job.context.public
    counts, histograms = np.zeros(len(places) + len(places.categories) * COLUMNS), np.zeros(homes.SIZE)
    (seven,), cafe = places.find(["p7"]), len(places) + places.categories.index("cafe") * COLUMNS
    counts[seven], counts[cafe : cafe + COLUMNS] = 500, 300
    histograms[[spatial_index_of(places).cell[seven], CELLS + 3]] = 2000 * homes.VALUES
    return {"statistics": counts, "stgan_homes": histograms}


def count(job, earlier, seed=0, lost=False):
    truth = visitors(job)
    signal = lambda step, *_: None if lost else truth[step.stage.name]  # noqa: E731
    return run(job, earlier, signal, units=2000, seed=seed, stages=truth)


@pytest.mark.parametrize("stored", [lambda earlier: earlier, as_release_1_stored_it])
def test_counts_and_homes_add_up_over_small_jobs(stored):
    job = poi_job()
    last, truth = stored(first := count(job, None)), visitors(job)
    for seed in range(1, 9):
        last = count(job, last, seed)
    assert float(last.state[DEVIATION]) == pytest.approx(float(first.state[DEVIATION]) / 3, rel=0.1)
    assert np.std(last.state[COUNTS].numpy() - truth["statistics"]) < 1.2 * last.state[DEVIATION]
    errors = [
        np.std(Estimate.stored(each.state, "stgan_homes").total.numpy() - truth["stgan_homes"])
        for each in (first, last)
    ]
    assert errors[1] < 0.55 * errors[0]


def test_what_was_learnt_carries_over_by_place_id_and_category_name():
    earlier = count(poi_job(epsilon=8), None)
    job = poi_job([*range(1000, 1100), *range(399, 4, -1)])
    assert POI.carried_over(job.context, earlier.context) == "395 of the catalogue's 495 places carry over"
    state, truth = count(job, earlier, lost=True).state, visitors(job)
    assert np.abs(state[COUNTS].numpy() - truth["statistics"]).max() < 5 * state[DEVIATION]
    assert state[WEIGHTS].equal(earlier.state[WEIGHTS]) and state[UNITS] == pytest.approx(2000, abs=50)
    near = slice(max((home := truth["stgan_homes"][:CELLS].argmax()) - 1, 0), home + 2)
    assert state[homes.CELL_SHARES][near].sum() > 0.8
    assert job.start(earlier).for_silos.parts.keys() == job.start().for_silos.parts.keys()


def test_the_networks_carry_over_into_another_city():
    job = poi_job()
    state = {name: tensor + 0.01 for name, tensor in job.start().state.items()}
    start = poi_job([1, 1000]).start(job.as_earlier(state, [])).state
    networks = [name for name in state if name.startswith(("generator.", "discriminator.", "recommender."))]
    assert len(networks) > 5 and all(start[name].equal(state[name]) for name in networks)


@pytest.mark.parametrize("task", ["poi", "sales"])
def test_a_small_job_cannot_bury_well_trained_weights_in_noise(task):
    def job(epsilon):
        if task == "poi":
            return poi_job(epsilon=epsilon, stgan=False, rounds=3)
        return sales_job(epsilon)

    def moved(earlier):
        start, end = job(1).start(earlier).state, run(job(1), earlier, nothing, units=5000).state
        names = [name for name in start if name.startswith(("recommender.", "teacher."))]
        return torch.cat([(end[name] - start[name]).flatten() for name in names]).norm()

    assert moved(run(job(8), None, nothing, units=5000)) < 0.05 * moved(None)


def test_steps_shrink_with_equal_jobs_but_not_for_ever_and_not_in_a_new_stage():
    job, earlier, scales = poi_job(stgan=False), None, []
    for seed in range(14):
        earlier = run(job, earlier, nothing, units=50_000, seed=seed, stages=["statistics"])
        scales.append(step_scale(earlier.state))
    assert scales == pytest.approx([1 / min(jobs, 11) for jobs in range(1, 15)], rel=0.02)
    job = poi_job()
    step = next(step for step in job.spec.steps if step.stage.name == "stgan_likelihood")
    total = Total(torch.zeros(1), deviation=1, units=50_000, loss=0, clipped=0)
    assert step_scale(information.with_step_scale(job.spec, step, job.start(earlier).state, total)) == 1


@pytest.mark.parametrize("stored", [lambda earlier: earlier, as_release_1_stored_it])
def test_the_sales_profile_adds_up_and_survives_a_tiny_job(stored):
    def learn(epsilon, earlier, seed=0):
        job = sales_job(epsilon)
        size = len(job.start().state[PRIOR_MEAN])
        unit = np.r_[np.linspace(-1.2, 1.2, size) / size**0.5, 0.4, 0.4]
        return run(job, earlier, lambda *_: 400 * unit, units=400, seed=seed, stages=["profile"])

    def error(earlier):
        return float((earlier.state[PRIOR_MEAN] - truth).norm() / truth.norm())

    truth = learn(100, None).state[PRIOR_MEAN]
    last = stored(first := learn(1, None))
    for seed in range(1, 9):
        last = learn(1, last, seed)
    assert error(last) < 0.55 * error(first)
    assert error(learn(0.2, stored(learn(8, None)), 1)) < 0.1 < 0.5 < error(learn(0.2, None, 1))
