"""A Monte Carlo estimate of the Rademacher bound on the gap between training and test loss.

For a loss within [0, 1] and n independent windows, with probability 1 - DELTA every model in a class has

    test loss <= training loss + 2 R + 3 sqrt(ln(2 / DELTA) / (2 n))

where R is the mean, over random signs s, of the largest mean(s * loss) in the class. The class is every
student whose layers are no larger in norm than the trained one's.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkg.tasks.sales.common.tcn import TCN, huber_loss
from fedkg.tasks.sales.common.windows import Windows, select
from fedkg.tasks.sales.personal.forecaster import Forecaster
from fedkg.tasks.sales.personal.student import to_tensors

DELTA = 0.05
_MAX_WINDOWS, _SIGN_DRAWS, _ASCENT_STEPS = 300, 4, 8


@dataclass(frozen=True)
class Bound:
    windows: int
    training_loss: float
    test_loss: float
    complexity: float

    @property
    def gap(self) -> float:
        return 2 * self.complexity + 3 * math.sqrt(math.log(2 / DELTA) / (2 * self.windows))

    @property
    def verdict(self) -> str:
        if self.training_loss + self.gap >= 1:
            return "vacuous"
        return "loose" if self.gap > self.test_loss else "informative"


def estimate_bound(forecaster: Forecaster, training: Windows, test: Windows, seed: int) -> Bound | None:
    """None without windows on both sides."""
    rng = np.random.default_rng(seed)
    picks = [rng.permutation(np.flatnonzero(w["mask"].any(axis=1)))[:_MAX_WINDOWS] for w in (training, test)]
    if not all(map(len, picks)):
        return None
    samples = to_tensors(select(training, picks[0])), to_tensors(select(test, picks[1]))
    # Antithetic pairs of signs cancel the part of the mean that no model can change.
    draws = torch.from_numpy(rng.choice(np.array([-1, 1], np.float32), (_SIGN_DRAWS // 2, len(picks[0]))))
    complexity = np.mean([_max_correlation(forecaster, samples[0], signs) for signs in (*draws, *-draws)])
    with torch.no_grad():
        module = TCN.from_weights(forecaster.weights)
        losses = [float(_losses(forecaster, module, windows).mean()) for windows in samples]
    return Bound(len(picks[0]), losses[0], losses[1], float(complexity))


def _losses(forecaster: Forecaster, module: TCN, windows: dict[str, Tensor]) -> Tensor:
    losses = huber_loss(forecaster.calibration.forecast(module(windows), windows), windows["target"])
    return ((losses * windows["mask"]).sum(dim=1) / windows["mask"].sum(dim=1)).clamp(max=1)


def _max_correlation(forecaster: Forecaster, windows: dict[str, Tensor], signs: Tensor) -> float:
    """Frank-Wolfe ascent within each layer's ball. It finds a local maximum, so it underestimates."""
    module = TCN.from_weights(forecaster.weights)
    weights = list(module.parameters())
    radii = [weight.detach().norm() for weight in weights]
    best = -1.0
    for step in range(_ASCENT_STEPS):
        correlation = (signs * _losses(forecaster, module, windows)).mean()
        best = max(best, correlation.item())
        for weight, gradient, radius in zip(
            weights, torch.autograd.grad(correlation, weights), radii, strict=True
        ):
            weight.data.lerp_(radius * gradient / (gradient.norm() + 1e-12), 2 / (step + 3))
    return best
