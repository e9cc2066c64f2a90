"""The engine's guards, on models and inputs that are wrong on purpose."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedkg.engine.plan import lay_out
from fedkg.errors import RefusedError
from fedkg.privacy import batching
from fedkg.privacy.batching import Encoded, batched, narrowed
from fedkg.privacy.clipping import ClippedSum, read_total, whole_clip
from fedkg.privacy.device import CPU
from fedkg.privacy.faults import count_as_zero
from fedkg.privacy.gradients import unit_gradients
from fedkg.task.padding import bucket_length, padded
from fedkg.task.stage import Gradient, Statistic
from fedkg.task.units import Unit
from populations import Bins, population_of

pytestmark = pytest.mark.promises


def summed(query, *inputs, clip=1.0):
    units = (Encoded(key << 32, each) for key, each in enumerate(inputs))
    total = ClippedSum(query, clip, count_as_zero)
    if isinstance(query, Statistic):
        total.add_statistics(units)
    else:
        for gradients, losses, _ in unit_gradients(query, batched(units), CPU, count_as_zero):
            total.add_gradients(gradients, losses.numpy())
    return total.total


def rows(*values):
    return {"x": np.array(values, np.float32)[:, None]}


def linear_loss(module, batch):
    if (batch["x"] == 13).any():
        raise ValueError("unlucky")
    return module(batch["x"]).sum((1, 2))


LINEAR = Gradient(nn.Linear(1, 1, bias=False), linear_loss, max_loss=1.0, hooks=True)


@given(st.lists(st.tuples(st.integers(-1, 5), st.floats(width=32)), max_size=12), st.floats(0.01, 100))
def test_no_statistic_exceeds_the_clip(entries, clip):
    unit = {
        "index": np.array([e[0] for e in entries], int),
        "value": np.array([e[1] for e in entries], np.float32),
    }
    assert np.linalg.norm(summed(Statistic(5), unit, clip=clip)) <= whole_clip(clip)


@given(st.lists(st.floats(width=32), min_size=1, max_size=5), st.floats(0.01, 100))
def test_no_gradient_exceeds_the_clip(values, clip):
    assert np.linalg.norm(summed(LINEAR, rows(*values), clip=clip)) <= whole_clip(clip)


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
        summed(Gradient(module, loss, 1.0, hooks=True), rows(1, 2, 3), rows(4, 5, 6))


def test_a_long_unit_cannot_silence_short_ones_through_padding():
    def loss(module, batch):
        """Not a number wherever the input is zero, as a crafted model may be."""
        return module(batch["x"].log()).sum((1, 2))

    query, short = replace(LINEAR, loss=loss), [rows(3)] * 20
    moved = summed(query, rows(3, 3), *short) - summed(query, *short)
    assert np.linalg.norm(moved) <= whole_clip(1.0)


BINS = Statistic(200)
BINS_AS_GRADIENT = Gradient(
    nn.Embedding(200, 1), lambda module, batch: (module(batch["index"])[..., 0] * batch["value"])[:, 0], 1.0
)


def counts(steps, units, query=BINS, rate=1.0, **options):
    people = population_of(None, [Unit(str(n), {}) for n in units], **options)
    return np.array([people.clipped_sum(step, {"rate": rate}, query)[:200] for step in steps])


STEPS = lay_out([Bins(name="count", rounds=2, steps=2, weight=1)], groups=4)


def test_each_unit_is_in_one_group_which_depends_on_its_id_and_the_key_alone():
    dealt = counts(STEPS, range(200), groups=4, secret=b"a") > 0
    assert dealt.sum(0).tolist() == [n != 13 for n in range(200)]
    assert dealt.sum(1).min() > 25
    fewer = counts(STEPS, range(100, 200), groups=4, secret=b"a") > 0
    assert np.array_equal(fewer[:, 100:], dealt[:, 100:])
    assert not np.array_equal(counts(STEPS, range(200), groups=4, secret=b"b") > 0, dealt)


@pytest.mark.parametrize("query", [BINS, BINS_AS_GRADIENT], ids=["statistic", "gradient"])
def test_whether_a_unit_is_in_a_stages_sample_depends_on_its_key_alone(query):
    steps = lay_out([STEPS[0].stage] * 2)
    sampled = counts(steps, range(200), query, 0.25)
    assert 30 < np.count_nonzero(sampled[0]) < 70
    assert np.array_equal(sampled[0], sampled[3]) and not np.array_equal(sampled[0] > 0, sampled[4] > 0)
    assert np.array_equal(counts(steps, range(100, 200), query, 0.25)[:, 100:], sampled[:, 100:])


@pytest.mark.parametrize(("room", "encoded"), [(0, 200 + 3 * 199), (12 * 64, 200 + 3 * 135), (1 << 20, 200)])
def test_keeping_encoded_units_changes_nothing(monkeypatch, room, encoded):
    steps, calls, encode = lay_out([STEPS[0].stage]), [], Bins.encode
    expected = counts(steps, range(200))
    monkeypatch.setattr(Bins, "encode", staticmethod(lambda *given: calls.append(1) or encode(*given)))
    monkeypatch.setattr(batching, "_MAX_ROWS", 16)
    assert np.array_equal(counts(steps, range(200), BINS_AS_GRADIENT, cache_bytes=room), expected)
    assert len(calls) == encoded


@pytest.mark.parametrize("count", [1, 40, 2000])
@pytest.mark.parametrize("size", [1, 16])
def test_narrower_batches_hold_each_unit_once_in_a_row_that_follows_from_its_key(count, size):
    keys = np.random.default_rng(count).integers(1 << 63, size=count).tolist()
    units = (Encoded(key, {"key": np.full(1 + key % 2, key)}) for key in keys)
    seen = []
    for batch in narrowed((each.at(7) for each in batched(units)), lambda _: size):
        assert (len(batch), batch.step, batch["key"][:, 0].tolist()) == (size, 7, batch.keys.tolist())
        seen += [(int(batch.keys[row]), row) for row in batch.used]
    assert sorted(seen) == sorted((key, (key >> 32) % size) for key in keys)


@given(st.integers(1, 1000), st.integers(0, 1000))
def test_padding_to_a_bucket_adds_zeros_and_at_most_quadruples_the_length(length, more):
    longer = padded(np.ones((2, length)), bucket_length(length, length + more), axis=-1)
    assert length <= longer.shape[1] == bucket_length(longer.shape[1], length + more) <= 4 * length
    assert longer[:, :length].all() and longer.sum() == 2 * length
