"""Pooling a statistic over jobs, on synthetic counts whose truth is known."""

import numpy as np
import pytest
import torch

from fedkg.task.pooling import Estimate, pooled

SIZE = 5000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def popularity(rng):
    """Per user, with a long tail."""
    return rng.lognormal(0, 1.5, SIZE) / 10_000


def release(rng, per_user, users, deviation):
    total = torch.from_numpy(per_user * users + rng.normal(0, deviation, SIZE))
    spread = deviation / 0.15
    return Estimate.of(total, deviation, units=users + rng.normal(0, spread), units_deviation=spread)


def pool(releases):
    estimate = None
    for each in releases:
        estimate = pooled(estimate, each)
    return estimate


def error(estimate, truth):
    return float(np.sqrt(np.square(estimate.total.numpy() - truth).mean()))


@pytest.mark.parametrize(
    "jobs",
    [
        [(10_000, 6.0)] * 9,
        [(10_000, 2.0), (10_000, 20.0)],
        [(10_000, 20.0), (10_000, 2.0)],
        [(users, 5.0) for users in range(4_000, 20_000, 2_000)],
        [(10_000, 5.0), (5_000, 5.0), (500, 5.0)],
    ],
    ids=["equal", "small after large", "large after small", "growing", "running out of budget"],
)
def test_the_error_is_that_of_inverse_variance_weights_and_is_stated(rng, jobs):
    per_user, most = popularity(rng), max(users for users, _ in jobs)
    estimate = pool(release(rng, per_user, *job) for job in jobs)
    best = most / np.sqrt(sum((users / deviation) ** 2 for users, deviation in jobs))
    assert estimate.units == pytest.approx(most, rel=0.02)
    assert error(estimate, per_user * most) == pytest.approx(best, rel=0.08)
    assert estimate.with_one_deviation()[1] == pytest.approx(best, rel=0.08)


def test_after_a_turnover_the_past_does_not_outweigh_the_present(rng):
    before, now = popularity(rng), popularity(rng)
    new = release(rng, now, 50_000, 5.0)
    estimate = pooled(pool(release(rng, before, 50_000, 5.0) for _ in range(12)), new)
    assert error(estimate, now * 50_000) < error(new, now * 50_000)


def test_noise_on_new_elements_does_not_pass_for_a_signal(rng):
    per_user, new = np.zeros(SIZE), torch.arange(SIZE) >= SIZE - 1000
    earlier = release(rng, per_user, 10_000, 1.0).reindexed(torch.arange(SIZE).masked_fill(new, -1))
    per_user[-1] = 0.01
    total, deviation = pooled(earlier, release(rng, per_user, 10_000, 10.0)).with_one_deviation()
    assert deviation == pytest.approx(1, rel=0.05) and total[-1] == pytest.approx(100, abs=30)
    assert (total[new][:-1].abs() > 4 * deviation).sum() <= 5


@pytest.mark.parametrize("users", [(0, 0), (0, 500), (500, 0), (-100, -200)])
def test_a_job_with_nobody_in_it_leaves_a_finite_estimate(rng, users):
    total, deviation = pool(release(rng, popularity(rng), each, 5.0) for each in users).with_one_deviation()
    assert total.abs().max() < 100 and 0 < deviation < 10
