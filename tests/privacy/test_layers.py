"""Ordinary layers under the default per-unit gradients, against a loop and against a hostile coordinator."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from opacus.layers import DPGRU
from torch import nn
from torch.nn import functional

from fedkg.engine.independence import Trial
from fedkg.errors import RefusedError
from fedkg.privacy import faults
from fedkg.privacy.batching import Encoded, UnitBatch
from fedkg.privacy.clipping import vector_size
from fedkg.privacy.device import CPU
from fedkg.privacy.dropout import KeyedDropout
from fedkg.privacy.gradients import trainable, unit_gradients
from fedkg.task.optimisers import adam_step, weights_of, with_weights
from fedkg.task.stage import Gradient, Stage
from fedkg.task.units import Units
from populations import factor_every_matrix, job_of

pytestmark = pytest.mark.promises

WIDTH = 16


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def tokens(x):
    return (x.abs() * 3).long() % 7


def tied(directly=True):
    embedding, output = nn.Embedding(7, 4), nn.Linear(4, 7)
    output.weight = embedding.weight
    if not directly:
        return Apply(lambda x, e, o: o(e(tokens(x))), embedding, output)
    return Apply(lambda x, e, o: o(e(tokens(x))) + e(tokens(x)) @ e.weight.T, embedding, output)


def pretrained():
    """Stands in for a file of weights: they are the same whatever torch's generator holds."""
    frozen = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout()).requires_grad_(False).eval()
    for parameter in frozen.parameters():
        parameter.copy_(torch.arange(parameter.numel()).sin().view_as(parameter))
    return nn.Sequential(frozen, nn.Linear(8, 1))


def attention(dropout=0.0, **options):
    def attend(x, layer):
        x = x.view(-1, 4, 4).transpose(0, 1)
        return layer(x, x, x, key_padding_mask=x[..., 0].T > 3, **options)[0].transpose(0, 1)

    return Apply(attend, nn.MultiheadAttention(4, 2, dropout))


def transformer(dropout):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (4, 4)), nn.TransformerEncoder(layer, 2), nn.Linear(4, 1))


def image(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 4, 3, padding=1), *layers)


PLAIN = {
    "Linear": lambda: nn.Sequential(nn.Linear(WIDTH, 8), nn.ReLU(inplace=True), nn.Linear(8, 1)),
    "Conv1d": lambda: nn.Sequential(nn.Unflatten(1, (2, 8)), nn.Conv1d(2, 4, 3, dilation=2, groups=2)),
    "Conv2d and GroupNorm": lambda: image(nn.GroupNorm(2, 4), nn.MaxPool2d(2)),
    "Embedding": lambda: Apply(lambda x, layer: layer(tokens(x)), nn.Embedding(7, 3, padding_idx=0)),
    "tied weights": tied,
    "tied layers": lambda: tied(directly=False),
    "one layer twice": lambda: Apply(lambda x, f: f(f(x).tanh()), nn.Linear(WIDTH, WIDTH, bias=False)),
    "positions": lambda: Apply(lambda x, e: x * e(torch.arange(4)).flatten(), nn.Embedding(4, 4)),
    "LayerNorm": lambda: nn.Sequential(nn.Linear(WIDTH, 8), nn.LayerNorm(8), nn.GELU()),
    "MultiheadAttention": attention,
    "TransformerEncoder": lambda: transformer(0.0),
    "DPGRU": lambda: Apply(lambda x, layer: layer(x.view(-1, 2, 8))[0], DPGRU(8, 3, batch_first=True)),
    "LSTM": lambda: Apply(lambda x, layer: layer(x.view(-1, 2, 8))[0], nn.LSTM(8, 3, batch_first=True)),
    "frozen": pretrained,
}
WITH_DROPOUT = {
    "Dropout": lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(WIDTH, 8), nn.Dropout(0.3, inplace=True)),
    "Dropout2d": lambda: image(nn.Dropout2d(0.3)),
    "attention's weights": lambda: attention(0.3),
    "fused attention": lambda: attention(0.3, need_weights=False),
    "TransformerEncoder with dropout": lambda: transformer(0.3),
}
MODELS = PLAIN | WITH_DROPOUT


def loss(module, batch):
    """The module sees [rows, WIDTH], as an ordinary one does."""
    return (module(batch["x"].flatten(0, 1)).reshape(len(batch), -1) - 1).square().mean(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["written out", "factored"])
def either_method(request, monkeypatch):
    if request.param == "factored":
        factor_every_matrix(monkeypatch)


def batch_of(keys, rows=3, step=0):
    units = [{"x": np.random.default_rng(key).normal(size=(rows, WIDTH)).astype("f")} for key in keys]
    return UnitBatch.of([Encoded(key, unit) for key, unit in zip(keys, units, strict=True)]).at(step)


def gradients_of(module, batch, loss=loss):
    [(gradients, _, _)] = unit_gradients(Gradient(module, loss, 1.0), [batch], CPU, faults.stop)
    return torch.stack(list(gradients))


def autograd(module, batch):
    gradients = torch.autograd.grad(loss(module, batch).sum(), trainable(module))
    return torch.cat([each.flatten() for each in gradients])


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("name", MODELS)
def test_each_layers_gradients_equal_a_loop_over_single_units(name, rows, either_method):
    module, keys = MODELS[name](), range(4)
    for key, gradient in zip(keys, gradients_of(module, batch_of(keys, rows)), strict=True):
        alone = batch_of([key], rows)
        if name in PLAIN:
            expected = autograd(module, alone)
        else:
            with KeyedDropout(alone.uniform):
                expected = autograd(module, alone)
        assert expected.norm() > 0 and (gradient - expected).norm() < 1e-4 * expected.norm()


@dataclass(frozen=True, kw_only=True)
class Learn(Stage):
    @staticmethod
    def encode(prepared, unit, rng):
        return {"x": rng.normal(size=(1 + 3 * (int(unit.id) % 2), WIDTH)).astype("f")}

    def query(self, context, state):
        return Gradient(with_weights(MODELS[self.name](), state, "model"), loss, 1.0)

    def apply_update(self, context, step, state, total):
        return state


@pytest.mark.parametrize("name", MODELS)
def test_no_layer_lets_one_unit_affect_another_by_a_single_bit(name, either_method):
    stage = Learn(name=name, rounds=1, steps=2, weight=1)
    job = job_of(stage)
    units, honest = Units([str(n) for n in range(16)], lambda _: {}), weights_of(MODELS[name](), "model")
    trial = Trial.draw(job, stage, honest, np.random.default_rng(0))
    # Crafted weights may make every vector overflow, so honest ones are tried too.
    effect = replace(trial, steps=[*trial.steps, (job.spec.steps[0], honest)]).effect(units, [1])
    assert effect.coupling == 0 and 0 < effect.move <= 1


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_is_run_once_and_then_only_its_kernels(name):
    runs = []

    def counted(module, batch):
        runs.append(1)
        return loss(module, batch)

    query = Gradient(MODELS[name](), counted, 1.0)
    assert len(list(unit_gradients(query, [batch_of([1, 2])] * 3, CPU, faults.stop))) == 3
    assert len(runs) == 1


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_dropout_follows_the_units_key_and_the_step_and_not_torchs_generator(name):
    module, batch = WITH_DROPOUT[name](), batch_of([1, 1])
    batch.keys[1] = 2
    before, first = torch.get_rng_state(), gradients_of(module, batch)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(1)
    assert torch.equal(gradients_of(module, batch), first)
    assert not torch.allclose(first[0], first[1])
    assert not torch.allclose(gradients_of(module, batch.at(1)), first)


def test_dropout_drops_its_share_and_keeps_the_mean():
    with KeyedDropout(batch_of([1]).uniform):
        values, channels = nn.Dropout(0.25)(torch.ones(20_000)), nn.Dropout2d(0.5)(torch.ones(1, 50, 3, 3))
        assert nn.Dropout().eval()(torch.ones(50)).all() and not nn.Dropout(1)(torch.ones(50)).any()
    assert (values == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert values.mean() == pytest.approx(1, abs=0.02)
    assert set(channels.sum((2, 3)).flatten().tolist()) == {0, 18}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(5, 5).tril(-1).bool()},
        {"attn_mask": torch.arange(5.0)[None]},
        {"enable_gqa": True},
    ],
)
def test_attention_equals_torchs(options):
    query, (key, value) = (
        torch.randn(2, 4, 5, 3),
        torch.randn(2, 2, 2 if "enable_gqa" in options else 4, 5, 3),
    )
    with KeyedDropout(None):
        ours = functional.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(ours, functional.scaled_dot_product_attention(query, key, value, **options))


@pytest.mark.parametrize(
    ("layer", "advice"),
    [
        (nn.BatchNorm1d(WIDTH, affine=False), "LayerNorm"),
        (nn.BatchNorm1d(WIDTH, track_running_stats=False).eval(), "LayerNorm"),
        (Apply(lambda x: x + torch.randn_like(x)), "batch.uniform"),
        (Apply(lambda x: x + torch.rand(WIDTH)), "batch.uniform"),
        (Apply(lambda x: x[:, torch.randperm(WIDTH)]), "batch.uniform"),
        (Apply(lambda x: x.sigmoid().bernoulli()), "batch.uniform"),
        (nn.AlphaDropout(), "batch.uniform"),
        (nn.RReLU(), "batch.uniform|torch.where"),
        (Apply(lambda x: x if x.sum() > 0 else -x), "torch.where"),
        (Apply(lambda x: x * x[x > 0].sum()), "torch.where"),
    ],
)
def test_a_loss_that_mixes_rows_or_draws_from_torchs_generator_is_refused_with_advice(layer, advice):
    with pytest.raises(RefusedError, match=advice):
        gradients_of(nn.Sequential(layer, nn.Linear(WIDTH, 1)), batch_of(range(3)))


def test_an_index_out_of_range_cannot_reach_another_units_gradient(either_method):
    module, batch, errors = nn.Embedding(5, 1), batch_of(range(3), rows=1), []
    batch.tensors["x"] = torch.tensor([[1], [7], [3]])
    parts = unit_gradients(Gradient(module, loss, 1.0), [batch], CPU, errors.append)
    assert sorted(row.nonzero().item() for gradients, *_ in parts for row in gradients) == [1, 3]
    assert len(errors) == 1


def test_frozen_layers_are_neither_noised_nor_sent():
    module = pretrained()
    assert vector_size(Gradient(module, loss, 1.0)) == vector_size(Gradient(module[1], loss, 1.0))
    assert weights_of(module, "model").keys() == {"model.1.weight", "model.1.bias"}


def test_a_step_moves_a_tied_weight_in_both_of_its_layers():
    module = tied()
    state = weights_of(module, "model")
    gradient = torch.ones(sum(each.numel() for each in trainable(module)))
    moved = with_weights(tied(), adam_step(state, "model", module, gradient, rate=0.5), "model")
    torch.testing.assert_close(moved.layers[1].weight, module.layers[0].weight - 0.5)
