"""Natural gradient descent for the shared scorer, with the curvature taken from synthetic users.

A few directions in weight space take up nearly all of a plain gradient's length, so once it is clipped,
noise drowns the others. Users therefore give their gradient in a basis that evens the directions out.
The basis comes from the Fisher information on global synthetic data, which is public and costs no budget.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fedkg.task.stage import COORDINATOR_ONLY, State
from fedkg.tasks.poi.common.candidate_sampling import Examples
from fedkg.tasks.poi.common.scorer import SHARED, prior_logits, surprise
from fedkg.tasks.poi.common.state_keys import WEIGHTS

BASIS = "basis.directions"
"""[weights, directions], scaled so that one moment's gradient has about length 1 in it."""
_REACH = f"{COORDINATOR_ONLY}recommender.reach"
_MOMENTUM = f"{COORDINATOR_ONLY}recommender.momentum"

DIRECTIONS = 384
SAMPLES = 2_000
STEPS_A_BASIS = 4
# Relative to the mean curvature. Flatter directions are mostly noise, and are not stretched further.
DAMPING = 0.5
RATE = 0.2
INERTIA = 0.5
# Beyond this the loss is not quadratic, and synthetic users may have understated the curvature.
LONGEST_MOVE = 1.0
PLAIN_SCALE, PLAIN_REACH = 0.25, 100.0


class _AlongBasis(torch.autograd.Function):
    """weights + shift @ basis.T, for a shift of zero, which spares the forward pass its product."""

    @staticmethod
    def forward(notes: Any, shift: Tensor, weights: Tensor, basis: Tensor) -> Tensor:
        notes.basis = basis
        return weights.repeat(len(shift), 1)

    @staticmethod
    def backward(notes: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ notes.basis, None, None


class Probe(nn.Module):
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
    """Plain gradients, until there are synthetic data to do better with."""
    basis = PLAIN_SCALE * torch.eye(SHARED.size, DIRECTIONS if reduced else SHARED.size)
    return {BASIS: basis, _REACH: torch.tensor(PLAIN_REACH)}


def with_basis(state: State, synthetic: Examples, seed: int) -> State:
    draws = torch.Generator().manual_seed(seed)
    moments = synthetic[torch.randint(len(synthetic), (SAMPLES,), generator=draws)].map(lambda t: t[:, None])
    copies = state[WEIGHTS].expand(SAMPLES, -1).requires_grad_()
    logits = (prior_logits(moments) + SHARED(copies, moments))[:, 0]
    # Fisher information draws labels from the model itself, so the generator need only supply situations.
    label = torch.multinomial(logits.softmax(-1), 1, generator=draws)[:, 0]
    (gradients,) = torch.autograd.grad(surprise(logits, label).sum(), copies)
    curvature, directions = torch.linalg.eigh(
        gradients.T @ gradients / SAMPLES + 1e-5 * torch.eye(SHARED.size)
    )
    damped = curvature[-DIRECTIONS:] + DAMPING * curvature.mean()
    reach = (curvature[-DIRECTIONS:] / damped).sum().clamp(min=1)
    return {
        **state,
        BASIS: (directions[:, -DIRECTIONS:] / (damped * reach).sqrt()).contiguous(),
        _REACH: reach,
    }


def move(state: State, gradient: Tensor) -> Tensor:
    """The change of weights that would undo a gradient given in the basis, if the loss were quadratic."""
    change = -state[_REACH] * (state[BASIS] @ gradient)
    return change / max(float(change.norm()) / LONGEST_MOVE, 1)


def step(state: State, direction: Tensor, progress: float) -> State:
    """`direction` is the users' mean gradient, each scaled to length 1."""
    change = (1 - progress / 2) * move(state, RATE * direction)
    momentum = state.get(_MOMENTUM, torch.zeros_like(change)).lerp(change, 1 - INERTIA)
    return {**state, WEIGHTS: state[WEIGHTS] + momentum, _MOMENTUM: momentum}
