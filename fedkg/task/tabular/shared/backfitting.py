"""The coordinator's optimiser for the additive model: Jacobi backfitting with momentum.

Each step takes a Newton step for every term by itself, smooths each column's result, and moves part of the
way there. The released counts stand in for the Hessian's diagonal. The last weights are a tail average.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from fedkg.task.tabular.common.objectives import Array
from fedkg.task.tabular.shared.smoothing import smooth_bins, smooth_categories

# Tuned, as a set.
_FIRST_RATE, _MOMENTUM, _MAX_NEWTON_STEP = 0.45, 0.5, 2.0
AVERAGED = 0.7
"""The last part of the steps, whose weights are averaged."""
# Columns that say the same each take the whole step. That shows as rate times curvature above this.
_UNSTABLE = 2.0


@dataclass(frozen=True, kw_only=True)
class Design:
    """What stays the same in all steps. Arrays are [terms]."""

    starts: Array
    bins: Array
    """[numbers]: how many of each number's bins are in use."""
    counts: Array
    averaged_steps: float


@dataclass(frozen=True, kw_only=True)
class Observation:
    gradient: Array
    """[terms, outputs]"""
    noise_variance: Array
    """[terms]: of this step's gradient."""
    curvature: Array
    """[outputs]: the Hessian of the intercept."""
    dispersion: float
    """1, or for regression the variance of the residuals."""


@dataclass(frozen=True, kw_only=True)
class Backfitting:
    """All fields are arrays, so that they fit into a job's state."""

    weights: Array
    velocity: Array
    direction: Array
    evidence: Array
    """A moving average of the Newton targets, from which the priors are chosen."""
    leverage: Array
    """How far each weight ends up moving for one unit of its gradient."""
    curvature: Array
    rate: Array
    steps: Array

    @classmethod
    def start(cls, weights: Array) -> Self:
        zeros, rate = np.zeros_like(weights), np.array(_FIRST_RATE)
        arrays = dict.fromkeys(("velocity", "direction", "evidence", "leverage"), zeros)
        return cls(weights=weights, **arrays, curvature=zeros[0], rate=rate, steps=np.array(0.0))

    def step(self, design: Design, seen: Observation) -> Self:
        # The moving averages have the noise of a plain mean of `span` steps.
        span = min(float(self.steps) + 1, design.averaged_steps)
        blend = 1 / span if span < design.averaged_steps else min(2 / (span + 1), 1)
        curvature = self.curvature + blend * (seen.curvature - self.curvature)
        share = design.counts / design.counts[0]
        hessian = np.outer(share + 1 / design.counts[0], curvature)
        # The intercept takes the part of the gradient that all columns have in common.
        gradient = seen.gradient - np.outer(np.r_[0, share[1:]], seen.gradient[0])
        newton = self.weights - gradient / hessian
        evidence = self.evidence + blend * (newton - self.evidence)
        variance = seen.dispersion / hessian + seen.noise_variance[:, None] / span / np.square(hessian)
        outputs = zip(newton.T, evidence.T, variance.T, strict=True)
        smoothed, kept = np.stack([_smoothed(design, *each) for each in outputs], -1)
        direction = smoothed - self.weights
        # A bin full of a rare class has far more curvature than its count suggests.
        direction = direction.clip(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        rate, velocity = self.rate, self.velocity
        if moved := (hessian * np.square(velocity)).sum():
            # The secant estimate of the curvature along the last move, relative to the diagonal's.
            stiffness = (hessian * velocity * (self.direction - direction)).sum() / moved
            if rate * stiffness > _UNSTABLE:
                rate, velocity = np.array(1 / stiffness), np.zeros_like(velocity)
        velocity = _MOMENTUM * velocity + rate * direction
        return replace(
            self,
            weights=self.weights + velocity,
            velocity=velocity,
            direction=direction,
            evidence=evidence,
            leverage=np.maximum(kept - share[:, None], 0) / hessian,
            curvature=curvature,
            rate=rate,
            steps=np.array(self.steps + 1),
        )


def _smoothed(design: Design, newton: Array, evidence: Array, variance: Array) -> Array:
    """One output's [terms] effects. Each column's have a mean of 0 over the rows.

    Below them is the weight of each term's own Newton target in its effect.
    """
    both = np.zeros((2, len(newton)))
    effects = both[0]
    effects[0] = newton[0]
    for column, (start, end) in enumerate(pairwise(design.starts[1:].tolist())):
        if column < len(design.bins):
            end = start + 1 + design.bins[column]
            bins = slice(start + 1, end)
            both[:, bins] = smooth_bins(newton[bins], evidence[bins], variance[bins])
            # The blank is no neighbour of any bin. Its prior variance is 1.
            both[:, start] = np.array([newton[start], 1]) / (1 + variance[start])
        else:
            both[:, start:end] = smooth_categories(
                *(each[start:end] for each in (newton, evidence, variance))
            )
        effects[start:end] -= np.average(effects[start:end], weights=design.counts[start:end] + 1e-9)
    return both
