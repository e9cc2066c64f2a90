"""The engine's guards, on models and inputs that are wrong on purpose."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedkg.errors import RefusedError
from fedkg.plan import Stage, lay_out
from fedkg.privacy import batching, population
from fedkg.privacy.batching import Encoded, batched
from fedkg.privacy.clipping import read_total, sum_of_units, whole_clip
from fedkg.privacy.population import Population
from fedkg.track import Gradient, Statistic
from fedkg.unit import Unit

pytestmark = pytest.mark.promises


def summed(query, *inputs, clip=1.0):
    return sum_of_units(query, batched(Encoded(key, each) for key, each in enumerate(inputs)), clip)


def rows(*values):
    return {"x": np.array(values, np.float32)[:, None]}


def linear_loss(module, batch):
    if (batch["x"] == 13).any():
        raise ValueError("unlucky")
    return module(batch["x"]).sum((1, 2))


LINEAR = Gradient(nn.Linear(1, 1, bias=False), linear_loss, largest_loss=1.0)


@given(st.lists(st.tuples(st.integers(-1, 5), st.floats(width=32)), max_size=12), st.floats(0.01, 100))
def test_no_statistic_exceeds_the_clip(entries, clip):
    unit = {
        "index": np.array([e[0] for e in entries], int),
        "value": np.array([e[1] for e in entries], np.float32),
    }
    assert np.linalg.norm(summed(Statistic(5), unit, clip=clip)) <= whole_clip(clip) * (1 + 1e-12)


@given(st.lists(st.floats(width=32), min_size=1, max_size=5), st.floats(0.01, 100))
def test_no_gradient_exceeds_the_clip(values, clip):
    assert np.linalg.norm(summed(LINEAR, rows(*values), clip=clip)) <= whole_clip(clip) * (1 + 1e-12)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 13])
def test_a_unit_that_is_not_finite_or_raises_counts_as_zero_and_spares_the_rest(bad):
    good = rows(0.25), rows(2, 3)
    assert np.allclose(summed(LINEAR, good[0], rows(1, bad, 1), good[1]), summed(LINEAR, *good))
    total = read_total(LINEAR, summed(LINEAR, *good), clip=1.0, deviation=0)
    assert (total.vector.item(), total.units, total.clipped) == pytest.approx((1.25, 2, 1))


def twice(module, batch):
    module(batch["x"])
    return linear_loss(module, batch)


@pytest.mark.parametrize(
    ("module", "loss"),
    [
        (nn.Linear(1, 1), lambda module, batch: module(batch["x"]).sum(1)),
        (nn.Linear(1, 1), lambda module, batch: module(batch["x"].flatten(0, 1)).view(2, -1).sum(1)),
        (nn.Linear(1, 1), lambda module, batch: (batch["x"] @ module.weight + module.bias).sum((1, 2))),
        (nn.Linear(1, 1), twice),
        (nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Linear(1, 1)), linear_loss),
        (nn.Sequential(nn.Dropout(), nn.Linear(1, 1)), linear_loss),
    ],
    ids=[
        "loss of [B, 1]",
        "unit not on axis 0",
        "weight used directly",
        "unused call",
        "BatchNorm",
        "Dropout",
    ],
)
def test_a_model_that_could_escape_clipping_is_refused(module, loss):
    with pytest.raises(RefusedError):
        summed(Gradient(module, loss, 1.0), rows(1, 2, 3), rows(4, 5, 6))


class Counting:
    """Each unit adds one to its own bin, and notes its draw."""

    def __init__(self):
        self.encoded = 0

    def encode(self, step, state, unit, rng):
        self.encoded += 1
        if unit.id == "13":
            raise ValueError("unlucky")
        return {"index": np.array([int(unit.id)]), "value": np.array([0.5 + rng.random() / 2])}


def counts(steps, units, track, **options):
    people = Population(track, [Unit(str(n), {}) for n in units], seed=0, **options)
    return np.array([sum_of_units(Statistic(200), people.batches(s, {}), 1.0)[:200] for s in steps])


STEPS = lay_out([Stage(name="count", rounds=2, steps=2, weight=1)], groups=4)


def test_each_unit_is_in_one_group_which_depends_on_its_id_and_the_key_alone():
    dealt = counts(STEPS, range(200), Counting(), groups=4, group_key=b"a") > 0
    assert dealt.sum(0).tolist() == [n != 13 for n in range(200)]
    assert dealt.sum(1).min() > 25
    fewer = counts(STEPS, range(100, 200), Counting(), groups=4, group_key=b"a") > 0
    assert np.array_equal(fewer[:, 100:], dealt[:, 100:])
    assert not np.array_equal(counts(STEPS, range(200), Counting(), groups=4, group_key=b"b") > 0, dealt)


def test_keeping_encoded_units_changes_nothing(monkeypatch):
    steps, keeping, forgetting = lay_out([STEPS[0].stage]), Counting(), Counting()
    expected = counts(steps, range(200), keeping)
    monkeypatch.setattr(population, "_KEPT_BYTES", 0)
    monkeypatch.setattr(batching, "_WINDOW_UNITS", 7)
    assert np.array_equal(counts(steps, range(200), forgetting), expected)
    assert (keeping.encoded, forgetting.encoded) == (200, 800)


def test_units_of_very_different_sizes_are_not_padded_to_each_other():
    units = [Encoded(key, {"x": np.ones(1000 if key < 32 else 1)}) for key in range(100)]
    assert [tuple(batch["x"].shape) for batch in batched(units)] == [(32, 1000), (68, 1)]
    assert torch.cat([batch["x"].sum(1) for batch in batched(units)]).sum() == 32_068
