"""Natural gradient descent for the shared scorer, with the curvature estimated on synthetic users.

A few directions make up nearly all of a plain gradient's norm, so after clipping, noise swamps the others.
Users therefore give their gradient in a whitening basis. It comes from the Fisher information on global
synthetic data, which is public and costs no budget.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fedkg.task.optimisers import step_scale
from fedkg.task.stage import COORDINATOR_ONLY, State
from fedkg.tasks.poi.common.examples import Examples
from fedkg.tasks.poi.common.scorer import SHARED, cross_entropy, prior_logits
from fedkg.tasks.poi.common.state_keys import WEIGHTS

BASIS = "basis.directions"
"""[weights, directions], scaled so that one query's gradient has about norm 1 in it."""
_INVERSE_CURVATURE = f"{COORDINATOR_ONLY}recommender.reach"
_VELOCITY = f"{COORDINATOR_ONLY}recommender.momentum"

# All of these are tuned.
DIRECTIONS = 384
SAMPLES = 2_000
STEPS_PER_BASIS = 4
# Relative to the mean curvature. Flatter directions are mostly noise, and are not stretched further.
DAMPING = 0.5
RATE = 0.2
MOMENTUM = 0.5
# A trust region: the loss is only locally quadratic, and synthetic users may understate the curvature.
MAX_STEP_NORM = 1.0
# The scale of the identity basis, and the inverse curvature, for plain gradients.
PLAIN_SCALE, PLAIN_STEP_SCALE = 0.25, 100.0


class _AlongBasis(torch.autograd.Function):
    """weights + shift @ basis.T at a shift of zero, so that the forward pass needs no product."""

    @staticmethod
    def forward(ctx: Any, shift: Tensor, weights: Tensor, basis: Tensor) -> Tensor:
        ctx.basis = basis
        return weights.repeat(len(shift), 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.basis, None, None


class BasisProjection(nn.Module):
    """Gives each unit its own copy of the weights, whose gradient Opacus then sees in the basis."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self._weights, self._basis = state[WEIGHTS], state[BASIS]
        self.shift = nn.Linear(1, self._basis.shape[1], bias=False)
        nn.init.zeros_(self.shift.weight)

    def forward(self, units: int) -> Tensor:
        copies: Tensor = _AlongBasis.apply(  # type: ignore[no-untyped-call]
            self.shift(self._weights.new_ones(units, 1)), self._weights, self._basis
        )
        return copies


def start(reduced: bool) -> State:
    """A scaled identity basis, which gives plain gradients until there are synthetic data.

    If `reduced`, it has only `DIRECTIONS` columns, like the basis that will replace it.
    """
    basis = PLAIN_SCALE * torch.eye(SHARED.size, DIRECTIONS if reduced else SHARED.size)
    return {BASIS: basis, _INVERSE_CURVATURE: torch.tensor(PLAIN_STEP_SCALE)}


def with_basis(state: State, synthetic: Examples, seed: int) -> State:
    """The state with a new basis: the Fisher matrix's leading eigenvectors, damped and whitened."""
    rng = torch.Generator().manual_seed(seed)
    queries = synthetic[torch.randint(len(synthetic), (SAMPLES,), generator=rng)]
    copies = state[WEIGHTS].expand(SAMPLES, -1).requires_grad_()
    logits = prior_logits(queries) + SHARED(copies, queries.map(lambda tensor: tensor[:, None]))[:, 0]
    # The Fisher information draws labels from the model itself, so the generator supplies only inputs.
    label = torch.multinomial(logits.softmax(-1), 1, generator=rng)[:, 0]
    (gradients,) = torch.autograd.grad(cross_entropy(logits, label).sum(), copies)
    fisher = gradients.T @ gradients / SAMPLES + 1e-5 * torch.eye(SHARED.size)
    curvature, directions = torch.linalg.eigh(fisher)
    damped = curvature[-DIRECTIONS:] + DAMPING * curvature.mean()
    scale = (curvature[-DIRECTIONS:] / damped).sum().clamp(min=1)
    basis = directions[:, -DIRECTIONS:] / (damped * scale).sqrt()
    return {**state, BASIS: basis.contiguous(), _INVERSE_CURVATURE: scale}


def newton_step(state: State, gradient: Tensor) -> Tensor:
    """The Newton step for a gradient given in the basis, cut to the trust region."""
    change = -state[_INVERSE_CURVATURE] * (state[BASIS] @ gradient)
    return change / max(float(change.norm()) / MAX_STEP_NORM, 1)


def step(state: State, direction: Tensor, progress: float) -> State:
    """One step with momentum. `direction` is the users' mean clipped gradient, in units of the clip."""
    change = step_scale(state) * (1 - progress / 2) * newton_step(state, RATE * direction)
    momentum = state.get(_VELOCITY, torch.zeros_like(change)).lerp(change, 1 - MOMENTUM)
    return {**state, WEIGHTS: state[WEIGHTS] + momentum, _VELOCITY: momentum}
