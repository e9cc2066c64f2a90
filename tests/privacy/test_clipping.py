"""The engine's guards, on models and inputs that are wrong on purpose."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedkg.engine.plan import Stage, lay_out
from fedkg.errors import RefusedError
from fedkg.privacy import batching, population
from fedkg.privacy.batching import Encoded, batched
from fedkg.privacy.clipping import read_total, sum_gradients, sum_statistics, whole_clip
from fedkg.task.padding import bucket_length, padded
from fedkg.task.stage import Gradient, Statistic
from fedkg.task.units import Unit
from populations import population_of

pytestmark = pytest.mark.promises


def summed(query, *inputs, clip=1.0):
    units = (Encoded(key, each) for key, each in enumerate(inputs))
    if isinstance(query, Statistic):
        return sum_statistics(query, units, clip)
    return sum_gradients(query, batched(units), clip)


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
    good = rows(0.25, 0, 0), rows(2, 3, 0)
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
        (nn.Linear(1, 1), lambda module, batch: module(batch["x"].flatten(0, 1)).view(len(batch), -1).sum(1)),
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


def test_a_long_unit_cannot_silence_short_ones_through_padding():
    def loss(module, batch):
        """Not a number wherever the input is zero, as a crafted model may be."""
        return module(batch["x"].log()).sum((1, 2))

    query, short = replace(LINEAR, loss=loss), [rows(3)] * 20
    moved = summed(query, rows(3, 3), *short) - summed(query, *short)
    assert np.linalg.norm(moved) <= whole_clip(1.0) * (1 + 1e-12)


class Counting:
    """Each unit adds its draw to its own bin, as a statistic or as a gradient."""

    def __init__(self):
        self.encoded = 0

    def encode(self, step, state, unit, rng):
        self.encoded += 1
        if unit.id == "13":
            raise ValueError("unlucky")
        return {"index": np.array([int(unit.id)]), "value": np.array([0.5 + rng.random() / 2], np.float32)}


BINS = Statistic(200)
BINS_AS_GRADIENT = Gradient(
    nn.Embedding(200, 1), lambda module, batch: (module(batch["index"])[..., 0] * batch["value"])[:, 0], 1.0
)


def counts(steps, units, track, query=BINS, **options):
    people = population_of(track, [Unit(str(n), {}) for n in units], **options)
    return np.array([people.clipped_sum(step, {}, query)[:200] for step in steps])


STEPS = lay_out([Stage(name="count", rounds=2, steps=2, weight=1)], groups=4)


def test_each_unit_is_in_one_group_which_depends_on_its_id_and_the_key_alone():
    dealt = counts(STEPS, range(200), Counting(), groups=4, group_key=b"a") > 0
    assert dealt.sum(0).tolist() == [n != 13 for n in range(200)]
    assert dealt.sum(1).min() > 25
    fewer = counts(STEPS, range(100, 200), Counting(), groups=4, group_key=b"a") > 0
    assert np.array_equal(fewer[:, 100:], dealt[:, 100:])
    assert not np.array_equal(counts(STEPS, range(200), Counting(), groups=4, group_key=b"b") > 0, dealt)


@pytest.mark.parametrize("query", [BINS, BINS_AS_GRADIENT], ids=["statistic", "gradient"])
def test_whether_a_unit_is_in_a_stages_sample_depends_on_its_id_alone(query):
    steps, query = lay_out([STEPS[0].stage] * 2), replace(query, portion=0.25)
    sampled = counts(steps, range(200), Counting(), query)
    assert 30 < np.count_nonzero(sampled[0]) < 70
    assert np.array_equal(sampled[0], sampled[3]) and not np.array_equal(sampled[0] > 0, sampled[4] > 0)
    assert np.array_equal(counts(steps, range(100, 200), Counting(), query)[:, 100:], sampled[:, 100:])


@pytest.mark.parametrize(("room", "encoded"), [(0, 200 + 3 * 199), (12 * 64, 200 + 3 * 135), (1 << 20, 200)])
def test_keeping_encoded_units_changes_nothing(monkeypatch, room, encoded):
    steps, track = lay_out([STEPS[0].stage]), Counting()
    monkeypatch.setattr(population, "_KEPT_BYTES", room)
    monkeypatch.setattr(batching, "_MAX_UNITS", 16)
    assert np.array_equal(
        counts(steps, range(200), track, BINS_AS_GRADIENT), counts(steps, range(200), Counting())
    )
    assert track.encoded == encoded


@given(st.integers(1, 10_000))
def test_padding_to_a_rung_adds_zeros_and_less_than_half(length):
    longer = padded(np.ones((2, length)), bucket_length(length), axis=-1)
    assert length <= longer.shape[1] == bucket_length(longer.shape[1]) < 1.5 * length
    assert longer[:, :length].all() and longer.sum() == 2 * length
