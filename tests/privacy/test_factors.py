"""Book-keeping clipping: on crafted factors, and on models that are large enough to choose it."""

import gc
import weakref
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedkg.engine.independence import Trial
from fedkg.engine.plan import lay_out
from fedkg.errors import RefusedError
from fedkg.privacy import clipping, factors, faults, products, tape, vectorised
from fedkg.privacy.batching import UnitBatch
from fedkg.privacy.clipping import ClippedSum
from fedkg.privacy.device import CPU
from fedkg.privacy.factors import Factors, Gradients
from fedkg.privacy.gradients import trainable, unit_gradients
from fedkg.privacy.population import Population
from fedkg.task.optimisers import weights_of, with_weights
from fedkg.task.stage import Gradient, Stage
from fedkg.task.units import Units
from populations import job_of

pytestmark = [pytest.mark.promises, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

HEIGHT, WIDTH = 5, 7
LAYER = Gradient(nn.Linear(WIDTH, HEIGHT), None, 1.0)


@pytest.fixture(params=["bytes", "float64"])
def either_kernel(request, monkeypatch):
    """torch multiplies bytes on any processor, however slowly."""
    if request.param == "float64" or not torch.cpu.get_capabilities().get("avx512_vnni"):
        monkeypatch.setattr(products, "has_byte_kernel", lambda _: request.param == "bytes")


def crafted(rng, rows, lookup):
    """One unit's factors and bias, of any size that float32 holds. Its rows often nearly cancel."""

    def values(*shape):
        drawn = rng.normal(size=shape) if rng.random() < 0.7 else np.ones(shape)
        return drawn * 10.0 ** rng.uniform(*[(-1, 1), (-6, 6), (-42, 39)][rng.integers(3)])

    left, right = rng.integers(2, size=rows) if lookup else values(rows, HEIGHT), values(rows, WIDTH)
    if rng.random() < 0.6:
        half = rows // 2
        left[half : 2 * half] = left[:half]
        right[half : 2 * half] = -right[:half] * (1 + 10 ** rng.uniform(-9, -1))
    return left, right, values(HEIGHT) * rng.integers(2)


def summed(units, clip=1.0, counted=True, together=1, **options):
    total = ClippedSum(LAYER, clip, lambda _: None, **options)
    for first in range(0, len(units), together):
        parts = zip(*units[first : first + together], strict=True)
        left, right, bias = (torch.tensor(np.array(each)) for each in parts)
        total.add_gradients(
            Gradients(bias, [Factors.of(0, (HEIGHT, WIDTH), left, right, None)]), np.zeros(len(left)), counted
        )
    return total.total[:-3]


@pytest.mark.parametrize("lookup", [False, True])
@pytest.mark.parametrize("coarse", [False, True])
def test_no_factors_exceed_the_clip_however_they_cancel_or_round(monkeypatch, lookup, coarse):
    """With few bits, rounding is large enough to show if the bound left it out."""
    if coarse:
        monkeypatch.setattr(clipping, "_FINE_BITS", 8 if lookup else 13)
        monkeypatch.setattr(products, "_NARROW", 20)
    rng, parts = np.random.default_rng(0), []
    for _ in range(400):
        clip, unit = 10 ** rng.uniform(-2, 2), crafted(rng, rng.choice([1, 2, 9]), lookup)
        parts.append(np.linalg.norm(summed([unit], clip)) / clip)
    assert 0.8 < np.max(parts) <= 1


@pytest.mark.parametrize("lookup", [False, True])
@pytest.mark.parametrize(("rows", "units_per_carry"), [(1, clipping._UNITS_PER_CARRY), (4, 50)])
def test_sums_of_factors_are_exact_in_any_order_and_any_company(
    monkeypatch, lookup, rows, units_per_carry, either_kernel
):
    monkeypatch.setattr(clipping, "_UNITS_PER_CARRY", units_per_carry)
    rng = np.random.default_rng(1)
    units = [crafted(rng, rows, lookup) for _ in range(300)]
    alone = sum(summed([unit]) for unit in units)
    assert np.linalg.norm(alone) > 5
    assert np.array_equal(summed(units, together=128), alone)
    assert np.array_equal(summed(units[::-1], together=7), alone)
    assert not summed(units, together=128, counted=False).any()


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("shape", [(70, 300), (300, 70), (1, 4096), (4096, 1)])
def test_bytes_and_float64_give_the_same_sum_up_to_the_largest_integers(monkeypatch, rows, shape):
    """Half of the units put their whole norm into one value, and their two rows nearly cancel."""
    generator, sums = torch.Generator().manual_seed(0), []
    left, right = (torch.randn(700, rows, size, generator=generator) for size in shape)
    left[:350, :, 0], right[:350, :, 0] = 1e6, torch.tensor([1e6, -0.9e6])[:rows]
    for kernel in products.has_byte_kernel, lambda _: False:
        monkeypatch.setattr(products, "has_byte_kernel", kernel)
        total = ClippedSum(Gradient(nn.Linear(*shape[::-1], bias=False), None, 1.0), 1.0, faults.stop)
        total.add_gradients(
            Gradients(torch.zeros(700, 0), [Factors.of(0, shape, left, right, None)]), np.zeros(700)
        )
        sums.append(total.total)
    assert np.array_equal(*sums) and sums[0][0] == pytest.approx(350 * [1, 0.775][rows - 1], rel=0.1)


@pytest.mark.parametrize("width", [300, 40_000], ids=["float32", "float64"])
def test_no_norm_is_below_the_exact_one(width):
    """Values just over half a step of float32, after a 1, are the worst for a running sum."""
    rng = np.random.default_rng(0)
    for case in range(20):
        left, right = rng.normal(size=(2, 1, 1 + case % 3, width)) * 10.0 ** rng.uniform(
            -30, 12, (2, 1, 1, 1)
        )
        if case % 2:
            right[..., 1:] = right[..., :1] * 2**-12.01
        if left.shape[1] > 1:
            left[:, 1], right[:, 1] = left[:, 0], -right[:, 0] * (1 + 1e-6)
        some = Factors.of(0, (3, width), torch.tensor(left[..., :3]), torch.tensor(right), None)
        assert some.squared_norms[0] >= some.gradient(0).square().sum()
        assert (some.row_norms[1] >= some.right.double().norm(dim=2).numpy()).all()


@pytest.mark.parametrize("width", [1, 7, 661, 20_000])
def test_a_rows_norm_does_not_depend_on_the_other_rows(width):
    rows = torch.randn(9, 3, width, generator=torch.Generator().manual_seed(0))
    for kind in np.float32, np.float64:
        apart = [factors.squared_rows(each[None], kind)[0] for each in rows]
        assert np.array_equal(factors.squared_rows(rows, kind), apart)


def test_gram_matrices_stay_in_float64_where_float32_might_mean_less():
    right = torch.ones(1, 2, 64)
    with torch.autocast("cpu"):
        assert factors._precision((64, 64), right) == torch.float64
    assert factors._precision((64, 64), right.to("meta")) == torch.float64
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert factors._precision((64, 64), right) == torch.float64
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_a_kernel_that_is_off_by_one_is_not_used(monkeypatch):
    def nearly(left, right):
        product = left.int() @ right.int()
        product[3, 4] += len(right) == 384
        return product

    monkeypatch.setattr(torch, "_int_mm", nearly)
    assert not products.has_byte_kernel.__wrapped__((HEIGHT, WIDTH))


def test_a_sum_past_what_float64_holds_is_rounded_only_once():
    unit = (
        np.ones((1, HEIGHT)) * [1, 0, 0, 0, 1e-3],
        np.ones((1, WIDTH)) * [3, 0, 0, 0, 0, 0, 1e-3],
        np.zeros(HEIGHT),
    )
    total, count = ClippedSum(LAYER, 1.0, faults.stop), 1000 * 511
    for _ in range(1000):
        left, right, bias = (torch.tensor(each).expand(511, *each.shape) for each in unit)
        total.add_gradients(
            Gradients(bias, [Factors.of(0, (HEIGHT, WIDTH), left, right, None)]), np.zeros(511)
        )
    assert np.array_equal(total.total[:-3], count * summed([unit]))


def test_without_clipping_factors_give_the_plain_sum():
    rng = np.random.default_rng(2)
    left, right = rng.normal(size=(3, HEIGHT)) * 1e6, rng.normal(size=(3, WIDTH))
    plain = summed([(left, right, np.ones(HEIGHT))], clipping=False)
    assert np.allclose(plain, [*(left.T @ right).ravel(), *np.ones(HEIGHT)], rtol=1e-5)


class Tokens(nn.Module):
    def forward(self, x):
        return (x[..., :2].abs() * 40).long() % 100


def language_model():
    table, output = nn.Embedding(100, 64), nn.Linear(64, 100)
    output.weight = table.weight
    return nn.Sequential(Tokens(), table, output)


MODELS = {
    "dense": (2, lambda: nn.Sequential(nn.Linear(64, 80), nn.Tanh(), nn.Linear(80, 64), nn.Linear(64, 1))),
    "embedding": (
        1,
        lambda: nn.Sequential(Tokens(), nn.Embedding(100, 64, padding_idx=-1), nn.Linear(64, 1)),
    ),
    "attention": (4, lambda: nn.TransformerEncoderLayer(64, 2, 64, 0.0, batch_first=True)),
    "tied": (1, language_model),
}
"""Each with the number of its matrices that are large enough."""


def loss(module, batch):
    return (module(batch["x"]).flatten(1) - 1).square().mean(1)


@dataclass(frozen=True, kw_only=True)
class Learn(Stage):
    @staticmethod
    def encode(prepared, unit, rng):
        return {"x": rng.normal(size=(1 + 3 * (int(unit.id) % 2), 64)).astype("f")}

    def query(self, context, state):
        return Gradient(with_weights(MODELS[self.name][1](), state, "model"), loss, 1.0)

    def apply_update(self, context, step, state, total):
        return state


@pytest.fixture(params=MODELS)
def case(request, monkeypatch):
    """Batches are narrowed and matrices packed, as those of a model with millions of weights are."""
    monkeypatch.setattr(vectorised, "_ENOUGH_WORK", 0)
    monkeypatch.setattr(tape, "_MIN_PACKED", 0)
    torch.manual_seed(0)
    stage = Learn(name=request.param, rounds=1, steps=2, weight=1)
    units = Units([str(n) for n in range(24)], lambda _: {})
    return stage, units, weights_of(MODELS[request.param][1](), "model")


@pytest.mark.parametrize("clip", [0.01, 100])
def test_a_large_models_clipped_sum_equals_a_loop_and_its_matrices_are_never_written_out(case, clip):
    stage, units, state = case
    step, query = lay_out([replace(stage, clip=clip)])[1], stage.query(None, state)
    population, expected = Population(None, units, secret=b"", on_fault=faults.stop), 0
    for batch in population.batches(step, state):
        for row in batch.used:
            pieces = torch.autograd.grad(
                loss(query.module, {"x": batch["x"][row, None]}), trainable(query.module)
            )
            flat = torch.cat([each.flatten() for each in pieces]).double().numpy()
            expected += flat * min(1, clip / np.linalg.norm(flat))
    error = np.linalg.norm(population.clipped_sum(step, state, query)[:-3] - expected)
    assert error < 1e-3 * np.linalg.norm(expected)
    for some, _, _ in unit_gradients(query, population.batches(step, state), CPU, faults.stop):
        assert len(some.factors) == MODELS[stage.name][0] and some.dense.shape[1] < 1000


@pytest.mark.parametrize("seed", range(3))
def test_under_hostile_weights_a_factored_unit_moves_only_its_own_vector_and_at_most_the_clip(case, seed):
    stage, units, honest = case
    job = job_of(stage)
    trial = Trial.draw(job, stage, honest, np.random.default_rng(seed))
    effect = replace(trial, steps=[*trial.steps, (job.spec.steps[0], honest)]).effect(units, [1, 9])
    assert effect.coupling == 0 and 0 < effect.move <= 1


def computed(module, loss, x, on_fault=faults.stop):
    keys = np.arange(len(x), dtype=np.uint64) << np.uint64(32)
    batch = UnitBatch(keys, {"x": x}, np.arange(len(x)))
    return [some for some, _, _ in unit_gradients(Gradient(module, loss, 1.0), [batch], CPU, on_fault)]


def test_a_steps_copies_of_the_weights_do_not_wait_for_the_garbage_collector():
    copies = []

    def noting(module, batch):
        copies.append(weakref.ref(module))
        return loss(module, batch)

    # The first use imports much of torch, which leaves cycles of its own.
    computed(nn.Linear(64, 64), loss, torch.randn(2, 1, 64))
    gc.disable()
    try:
        computed(nn.Linear(64, 64), noting, torch.randn(2, 1, 64))
        assert copies and not any(each() for each in copies)
    finally:
        gc.enable()


def test_a_matrix_that_is_also_used_directly_or_for_many_rows_is_written_out():
    layer = nn.Linear(64, 64)
    for each, rows in (lambda m, b: loss(m, b) + m.weight.square().sum(), 1), (loss, 64):
        [some] = computed(layer, each, torch.randn(2, rows, 64))
        assert not some.factors and some.dense.shape == (2, 65 * 64)


def test_a_bias_joins_its_matrix_only_if_nothing_else_uses_it():
    layers, x = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)]), torch.randn(2, 1, 64)
    for forward, joined in [
        (lambda a, b, x: b(a(x)), [True, True]),
        (lambda a, b, x: b(a(x)) + a.bias, [False, True]),
        (lambda a, b, x: b(functional.linear(a(x), a.weight)), [False, True]),
        (lambda a, b, x: b(functional.linear(a(x), b.weight, a.bias)), [False, False]),
    ]:

        def each(module, batch, forward=forward):
            return loss(partial(forward, *module), batch)

        [some] = computed(layers, each, x)
        assert [matrix.has_bias for matrix in some.factors] == joined
        expected = torch.autograd.grad(each(layers, {"x": x[:1]}), trainable(layers))
        torch.testing.assert_close(next(iter(some)), torch.cat([piece.flatten() for piece in expected]))


def test_the_method_is_chosen_without_reading_any_unit():
    """The first unit fails. A model that also fails on ones and zeros is still computed, the slow way."""
    for shift, factored in (0, 1), (2, 0):
        x, errors = torch.tensor([[500], [7]]), []
        [some] = computed(
            nn.Embedding(100, 64), lambda m, b, by=shift: loss(m, {"x": b["x"] - by}), x, errors.append
        )
        assert len(some) == len(errors) == 1 and len(some.factors) == factored


def test_a_model_whose_calls_change_from_run_to_run_is_refused():
    for lengths in [1, 2], [2, 1]:
        runs = iter(lengths)

        def changing(module, batch, runs=runs):
            return sum(loss(module, batch) for _ in range(next(runs)))

        with pytest.raises(RefusedError, match="keep nothing"):
            computed(nn.Linear(64, 64), changing, torch.randn(2, 1, 64))


def test_gradients_that_are_written_out_come_a_few_units_at_a_time(monkeypatch):
    monkeypatch.setattr(vectorised, "_MAX_VALUES", 100)
    parts = computed(nn.Conv1d(4, 4, 2), loss, torch.randn(16, 4, 3))
    assert [len(some) for some in parts] == [2] * 8
