"""The loss's change is judged against its noise, so that a healthy job's noisy losses raise no alarm."""

import random
import statistics

import pytest

from fedkg.engine.history import StepRecord
from fedkg_coordinator.learning_metrics import learning_metrics

pytestmark = pytest.mark.monitoring

STEPS = 8


def metrics_of(losses):
    """None is a lost step."""
    records = [
        StepRecord(
            index,
            "teacher",
            index // STEPS,
            loss is None,
            {} if loss is None else {"units": 100, "loss": 100 * loss},
        )
        for index, loss in enumerate(losses)
    ]
    return {
        sample.name: sample.value
        for family in learning_metrics({"sales": records})
        for sample in family.samples
    }


def rise(losses):
    found = metrics_of(losses)
    return found["fedkg_job_loss_change"] / found["fedkg_job_loss_change_standard_error"]


def test_the_standard_error_matches_the_noise():
    rng = random.Random(0)
    rises = [rise([rng.gauss(1, 3) for _ in range(4 * STEPS)]) for _ in range(300)]
    assert statistics.stdev(rises) == pytest.approx(1, abs=0.2)
    assert statistics.fmean(each > 5 for each in rises) < 0.01


def test_a_jump_and_a_climb_are_rises():
    rng = random.Random(0)
    for means in [1] * 16 + [2] * 8, [1 + step / 20 for step in range(24)]:
        assert rise([rng.gauss(mean, 0.2) for mean in means]) > 5


def test_the_change_is_per_unit_and_skips_lost_steps():
    found = metrics_of([2] * 8 + [None, 3] * 4 + [None] * 8)
    assert found["fedkg_job_loss_change"] == pytest.approx(1)
    assert found["fedkg_job_released_loss"] == pytest.approx(3)


@pytest.mark.parametrize("losses", [[], [None] * 16, [1] * 8, [1] * 8 + [None] * 7 + [9]])
def test_too_few_losses_give_no_change(losses):
    assert "fedkg_job_loss_change" not in metrics_of(losses)
