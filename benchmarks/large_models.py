"""CPU time of one step's clipped gradients for large models, beside no privacy and each of Opacus's modes.

The inputs are synthetic. The others take plain batches of whichever size suits them best. Prints Markdown.
"""

import argparse
import copy
import resource
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from timing import print_table, side_by_side
from torch import nn
from torch.nn import functional

from fedkg.engine.plan import lay_out
from fedkg.privacy import faults
from fedkg.privacy.population import Population
from fedkg.task.stage import Gradient, Stage
from fedkg.task.units import Units

CLASSES = 10
warnings.filterwarnings("ignore", module="opacus")


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


class Block(nn.Module):
    """Of linear layers, for which Opacus has ghost norms."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.projections, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.projections(self.first(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.output(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


def dense(scale, *, inputs=200, width=660, depth=3):
    width = round(width * scale**0.5)
    sizes = [inputs, *[width] * (depth - 1)]
    hidden = [layer for size in sizes for layer in (nn.Linear(size, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES)), lambda rng: rng.normal(size=inputs).astype("f")


def embedding(scale, *, words=15_500, width=64, tokens=32):
    words = round(words * scale)
    layers = nn.Embedding(words, width), Mean(), nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, CLASSES)
    return nn.Sequential(*layers), lambda rng: rng.integers(words, size=tokens)


def attention(scale, *, head=48, depth=2, tokens=16):
    width = 4 * round(head * scale**0.5)
    blocks = [Block(width) for _ in range(depth)]
    layers = nn.Embedding(600, width), *blocks, Mean(), nn.Linear(width, CLASSES)
    return nn.Sequential(*layers), lambda rng: rng.integers(600, size=tokens)


MODELS = {each.__name__: each for each in (dense, embedding, attention)}
MODELS["deep"] = partial(dense, inputs=50, width=400, depth=7)
# No constant of the engine was tuned on these.
MODELS["wide"] = partial(dense, inputs=1000, width=600, depth=2)
MODELS["long-embedding"] = partial(embedding, words=8000, width=128, tokens=100)
MODELS["deep-attention"] = partial(attention, head=40, depth=3, tokens=24)


@dataclass(frozen=True, kw_only=True)
class Classify(Stage):
    module: nn.Module

    @staticmethod
    def encode(prepared, unit, rng):
        return unit.rows

    def query(self, context, state):
        def loss(module, batch):
            return functional.cross_entropy(module(batch["x"]), batch["y"][:, 0], reduction="none")

        return Gradient(self.module, loss, max_loss=5.0)

    def apply_update(self, context, step, state, total):
        return state


def fedkg_step(module, x, y):
    [step] = lay_out([Classify(name="model", rounds=1, steps=1, weight=1, module=module)])
    units = Units([str(n) for n in range(len(x))], lambda n: {"x": x[n], "y": y[n, None]})
    population = Population(None, units, secret=b"benchmark", on_fault=faults.stop)
    return partial(population.clipped_sum, step, {}, step.stage.query(None, {}))


def plain_step(module, batches):
    module.zero_grad()
    for x, y in batches:
        functional.cross_entropy(module(x), y, reduction="sum").backward()


def opacus_step(module, batches, *, ghost):
    """Like fedkg's, it ends with the clipped sum, before any noise."""
    summing = {"loss_reduction": "sum"}
    options = {"noise_multiplier": 0, "max_grad_norm": 1.0, "expected_batch_size": 1, **summing}
    sgd, criterion = torch.optim.SGD(module.parameters(), lr=0), nn.CrossEntropyLoss(reduction="sum")
    if ghost:
        module = GradSampleModuleFastGradientClipping(module, max_grad_norm=1.0, **summing)
        optimiser = DPOptimizerFastGradientClipping(sgd, **options)
        criterion = DPLossFastGradientClipping(module, optimiser, criterion, **summing)
    else:
        module, optimiser = GradSampleModule(module, **summing), DPOptimizer(sgd, **options)

    def step():
        for x, y in batches:
            optimiser.zero_grad()
            criterion(module(x), y).backward()
            optimiser.accumulate() if ghost else optimiser.clip_and_accumulate()

    return step


def fastest(steps):
    return min(steps, key=lambda step: side_by_side(step, repeats=1))


def compare(name, scale, count, alone):
    torch.manual_seed(0)
    (module, draw), rng = MODELS[name](scale), np.random.default_rng(0)
    x, y = np.array([draw(rng) for _ in range(count)]), rng.integers(CLASSES, size=count)
    row = [name, f"{sum(map(torch.numel, module.parameters())):,}", count]
    if alone:
        [ours] = side_by_side(fedkg_step(module, x, y), repeats=1)
        return [*row, round(1000 * ours), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6]

    def batches(size, units=count):
        return list(zip(*(torch.from_numpy(each[:units]).split(size) for each in (x, y)), strict=True))

    plain = fastest([partial(plain_step, copy.deepcopy(module), batches(size)) for size in (64, 512)])
    ghost = fastest([opacus_step(copy.deepcopy(module), batches(size), ghost=True) for size in (64, 512)])
    ours, plain, ghost = side_by_side(fedkg_step(module, x, y), plain, ghost, repeats=5)
    # Hooks take the same time for each batch, and long.
    [hooks] = side_by_side(opacus_step(copy.deepcopy(module), batches(8, 32), ghost=False), repeats=2)
    hooks *= count / 32
    ratios = min(ghost, hooks) / ours, ours / plain
    return [*row, *(round(1000 * each) for each in (plain, ours, ghost, hooks)), *ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS)[:3], help=", ".join(MODELS))
    parser.add_argument("--millions", type=float, default=1, help="of weights")
    parser.add_argument("--units", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--memory", action="store_true", help="run fedkg alone, and show the process's peak")
    parser.add_argument("--no-onednn", action="store_true", help="leave fedkg only the others' kernels")
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = not given.no_onednn
    rows = [compare(name, given.millions, n, given.memory) for name in given.models for n in given.units]
    times = ["no privacy, ms", "fedkg, ms", "Opacus ghost, ms", "Opacus hooks, ms"]
    times += ["Opacus's best / fedkg", "fedkg / no privacy"]
    print_table(["model", "weights", "units", *(["fedkg, ms", "peak, GB"] if given.memory else times)], rows)


if __name__ == "__main__":
    main()
