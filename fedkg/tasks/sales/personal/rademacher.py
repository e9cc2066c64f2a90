"""A Monte Carlo estimate of the Rademacher bound on the gap between training and test loss.

For a loss within [0, 1] and n independent windows, with probability 1 - RISK every model in a class has

    test loss <= training loss + 2 R + 3 sqrt(ln(2 / RISK) / (2 n))

where R is the mean, over random signs s, of the largest mean(s * loss) in the class. Our class is every
student whose layers are no larger in norm than the trained one's.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkg.tasks.sales.common import network
from fedkg.tasks.sales.common.tcn import TCN
from fedkg.tasks.sales.common.windows import Windows, take
from fedkg.tasks.sales.personal import student
from fedkg.tasks.sales.personal.forecaster import Forecaster

RISK = 0.05
_WINDOWS = 300
_DRAWS = 4
_ASCENT_STEPS = 8


@dataclass(frozen=True)
class Bound:
    windows: int
    training_loss: float
    test_loss: float
    complexity: float

    @property
    def gap(self) -> float:
        return 2 * self.complexity + 3 * math.sqrt(math.log(2 / RISK) / (2 * self.windows))

    @property
    def vacuous(self) -> bool:
        """It then allows any loss at all."""
        return self.training_loss + self.gap >= 1


def estimate(forecaster: Forecaster, training: Windows, test: Windows, seed: int) -> Bound | None:
    """None without windows on both sides."""
    rng = np.random.default_rng(seed)
    picks = [
        rng.permutation(np.flatnonzero(seen["known"].any(axis=1)))[:_WINDOWS] for seen in (training, test)
    ]
    if not all(map(len, picks)):
        return None
    learnt, unseen = (
        student.tensors(take(seen, pick)) for seen, pick in zip((training, test), picks, strict=True)
    )
    # A sign and its opposite cancel the part of the mean that no model can change.
    draws = torch.from_numpy(rng.choice(np.array([-1, 1], np.float32), (_DRAWS // 2, len(picks[0]))))
    complexity = np.mean([_best_fit(forecaster, learnt, signs) for signs in (*draws, *-draws)])
    with torch.no_grad():
        module = TCN.holding(forecaster.weights)
        losses = [float(_losses(forecaster, module, seen).mean()) for seen in (learnt, unseen)]
    return Bound(len(picks[0]), losses[0], losses[1], float(complexity))


def _losses(forecaster: Forecaster, module: TCN, seen: dict[str, Tensor]) -> Tensor:
    errors = forecaster.choices.forecast(module(seen), seen) - seen["actual"]
    losses: Tensor = (network.huber(errors) * seen["known"]).sum(dim=1) / seen["known"].sum(dim=1)
    return losses.clamp(max=1)


def _best_fit(forecaster: Forecaster, seen: dict[str, Tensor], signs: Tensor) -> float:
    """Frank-Wolfe ascent within each layer's ball. It finds a local best, so it can only fall short."""
    module = TCN.holding(forecaster.weights)
    weights = list(module.parameters())
    radii = [weight.detach().norm() for weight in weights]
    best = -1.0
    for step in range(_ASCENT_STEPS):
        fit = (signs * _losses(forecaster, module, seen)).mean()
        best = max(best, fit.item())
        for weight, gradient, radius in zip(weights, torch.autograd.grad(fit, weights), radii, strict=True):
            weight.data.lerp_(radius * gradient / (gradient.norm() + 1e-12), 2 / (step + 3))
    return best
