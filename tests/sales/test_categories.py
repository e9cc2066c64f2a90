"""Yearly shapes and effects that are released by category, on synthetic weekly sales."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedkg.engine.planning import plan_job
from fedkg.errors import InputError
from fedkg.privacy.clipping import read_total
from fedkg.task.registry import get_task
from fedkg.tasks.sales.common.category_profiles import row_width
from fedkg.tasks.sales.common.series import FeatureSchema, bucket_of
from fedkg.tasks.sales.config import CATEGORY_PRECISION, CATEGORY_SUMS, SalesSettings
from fedkg.tasks.sales.personal.categories import CategoryProfiles
from fedkg.tasks.sales.personal.metrics import wape

TASK = get_task("sales")
WEEKS = pd.date_range("2022-01-03", periods=130, freq="7D")
DEPARTMENTS = {"ice": (1, 2.0), "soup": (-1, 1.0)}
"""The sign of the summer's effect, and a promotion's lift."""


def shop(seed, count, promo_from=0):
    rng, frames = np.random.default_rng(seed), []
    summer = -np.cos(2 * np.pi * WEEKS.day_of_year.to_numpy() / 365)
    for department, (sign, lift) in DEPARTMENTS.items():
        for index in range(count):
            promo = (rng.random(len(WEEKS)) < 0.2) * (np.arange(len(WEEKS)) >= promo_from)
            sales = rng.poisson(400 * np.exp(0.3 * sign * summer) * lift**promo)
            columns = {"series_id": f"{department}{index}", "date": WEEKS, "sales": sales}
            frames.append(pd.DataFrame(columns | {"promo": promo * 1, "department": department}))
    return pd.concat(frames, ignore_index=True)


@pytest.fixture(scope="module")
def mature():
    rows = shop(0, 60)
    return TASK.read(rows[rows.date < WEEKS[104]])


@pytest.fixture(scope="module")
def job(mature):
    return plan_job(TASK, [mature] * 3, None, settings={"horizon": 26, "known_ahead": ["promo"]})


def released(job, table, deviation):
    """The state after the stage's steps, with seeded noise."""
    state, rng = job.task.initial_state(job.context, None), np.random.default_rng(0)
    population = job.population(job.units(table), secret=b"")
    for step in (step for step in job.spec.steps if step.stage.name == "categories"):
        query = step.stage.query(job.context, state)
        summed = population.clipped_sum(step, state, query)
        total = read_total(query, summed + rng.normal(0, deviation, len(summed)), step.stage.clip, deviation)
        state = step.stage.apply_update(job.context, step, state, total)
    return state


@pytest.fixture(scope="module")
def state(job, mature):
    return released(job, mature, deviation=3)


def test_a_young_silo_gets_the_season_and_the_promotions_that_it_has_not_seen(job, state):
    assert job.context.settings.category == "department"
    rows = shop(1, 3, promo_from=104)
    history, future = rows[rows.date.between(WEEKS[96], WEEKS[103])], rows[rows.date >= WEEKS[104]]
    alone, joined = (TASK.fit(TASK.read(history), job.context, each, None).model for each in (None, state))
    errors = [
        wape(future.sales.to_numpy(), each.forecast(history, future).forecast) for each in (alone, joined)
    ]
    assert errors[1] < 0.5 * errors[0]
    totals = joined.forecast(
        history, future.assign(promo=0), total=True, by="department", scenarios={"on": {"promo": 1}}
    )
    assert totals.forecast[1::2] / totals.forecast[::2] == pytest.approx([2, 1], rel=0.25)


def test_a_series_adds_only_to_its_own_bucket_and_at_most_the_clip(job, mature):
    sums = released(job, mature.only("ice7"), deviation=0)[CATEGORY_SUMS]
    assert sums.any(dim=1).nonzero().tolist() == [[bucket_of("ICE", 1024)]]
    assert 0.9 < sums.norm() <= 1 + 1e-6


def test_a_later_job_adds_to_the_sums_only_if_its_buckets_are_the_same(job, state, mature):
    earlier = job.as_earlier(state, [])
    assert torch.equal(job.task.initial_state(job.context, earlier)[CATEGORY_SUMS], state[CATEGORY_SUMS])
    assert float(state[CATEGORY_PRECISION]) == pytest.approx(14 / 9), "14 releases of deviation 3"
    other = plan_job(TASK, [mature] * 3, None, settings={"known_ahead": ["promo"], "category_buckets": 64})
    assert not other.task.initial_state(other.context, earlier)[CATEGORY_SUMS].any()


@pytest.mark.parametrize(("size", "deviation", "most"), [(2, 2, 0.1), (1e9, 1e-4, 2), (0, 1e20, 0)])
def test_noise_gives_flat_profiles_and_no_state_gives_unbounded_ones(job, size, deviation, most):
    schema = FeatureSchema.shared(job.context.settings)
    sums = np.random.default_rng(0).normal(0, size, (1024, row_width(schema))).astype(np.float32)
    profiles = CategoryProfiles.denoised("department", sums, deviation, schema, map(str, range(40)))
    assert np.abs(profiles.shapes).mean() <= most and np.abs(profiles.shapes).max() <= 2
    assert np.abs(profiles.effects).mean() <= 2 * most


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"category": "aisle"}, "'aisle' must be a shared text column"),
        ({"category": "a", "shared": [{"name": "a", "kind": "number"}]}, "shared text column"),
        ({"category_buckets": 10**6}, "category_buckets"),
        ({"holidays": ["XX"]}, "no holidays are known for 'XX'"),
        ({"holidays": ["DE-XX"]}, "no holidays are known for 'DE-XX'"),
        ({"holidays": ["../x"]}, "holidays"),
    ],
)
def test_bad_settings_are_refused(values, cause):
    with pytest.raises(InputError, match=cause):
        SalesSettings.parse(values)
