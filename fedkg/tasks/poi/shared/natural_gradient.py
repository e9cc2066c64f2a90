"""Natural gradient descent for the shared scorers, with the curvature estimated on synthetic users.

A few directions make up nearly all of a plain gradient's norm, so after clipping, noise swamps the others.
Users therefore give their gradient in a whitening basis. It comes from the Fisher information on global
synthetic data, which is public and costs no budget.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedkg.task.optimisers import step_scale
from fedkg.task.stage import COORDINATOR_ONLY, State
from fedkg.tasks.poi.common.examples import Examples
from fedkg.tasks.poi.common.scorer import Scorer, cross_entropy, prior_logits

# All of these are tuned.
SAMPLES = 2_000
MOMENTUM = 0.5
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

    def __init__(self, weights: Tensor, basis: Tensor) -> None:
        super().__init__()
        self._weights, self._basis = weights, basis
        self.shift = nn.Linear(1, self._basis.shape[1], bias=False)
        nn.init.zeros_(self.shift.weight)

    def forward(self, units: int) -> Tensor:
        copies: Tensor = _AlongBasis.apply(  # type: ignore[no-untyped-call]
            self.shift(self._weights.new_ones(units, 1)), self._weights, self._basis
        )
        return copies


@dataclass(frozen=True, kw_only=True)
class NaturalGradient:
    scorer: Scorer
    weights: str
    basis: str
    """Both are keys in the state. The basis is [weights, directions], and a query's gradient has about norm
    1 in it."""
    directions: int
    damping: float
    """Relative to the mean curvature. Flatter directions are mostly noise, and are not stretched further."""
    rate: float
    max_step_norm: float
    """A trust region: the loss is only locally quadratic, and the synthetic curvature may be too low."""

    def key(self, name: str) -> str:
        """For what only the coordinator keeps of this scorer."""
        return f"{COORDINATOR_ONLY}{self.weights.partition('.')[0]}.{name}"

    def start(self, *, reduced: bool) -> State:
        """A scaled identity basis, which gives plain gradients until there are synthetic data.

        If `reduced`, it has only `directions` columns, like the basis that will replace it.
        """
        basis = PLAIN_SCALE * torch.eye(self.scorer.size, self.directions if reduced else self.scorer.size)
        return {self.basis: basis, self.key("inverse_curvature"): torch.tensor(PLAIN_STEP_SCALE)}

    def with_basis(self, state: State, synthetic: Examples, seed: int) -> State:
        """The state with a new basis: the Fisher matrix's leading eigenvectors, damped and whitened."""
        rng = torch.Generator().manual_seed(seed)
        queries = synthetic[torch.randint(len(synthetic), (SAMPLES,), generator=rng)]
        copies = state[self.weights].expand(SAMPLES, -1).requires_grad_()
        logits = (
            prior_logits(queries) + self.scorer(copies, queries.map(lambda tensor: tensor[:, None]))[:, 0]
        )
        # The Fisher information draws labels from the model itself, so the generator supplies only inputs.
        label = torch.multinomial(logits.softmax(-1), 1, generator=rng)[:, 0]
        (gradients,) = torch.autograd.grad(cross_entropy(logits, label).sum(), copies)
        fisher = gradients.T @ gradients / SAMPLES + 1e-5 * torch.eye(self.scorer.size)
        curvature, directions = torch.linalg.eigh(fisher)
        leading = slice(-self.directions, None)
        damped = curvature[leading] + self.damping * curvature.mean()
        scale = (curvature[leading] / damped).sum().clamp(min=1)
        basis = directions[:, leading] / (damped * scale).sqrt()
        return {**state, self.basis: basis.contiguous(), self.key("inverse_curvature"): scale}

    def newton_step(self, state: State, gradient: Tensor) -> Tensor:
        """The Newton step for a gradient given in the basis, cut to the trust region."""
        change = -state[self.key("inverse_curvature")] * (state[self.basis] @ gradient)
        return change / max(float(change.norm()) / self.max_step_norm, 1)

    def step(self, state: State, direction: Tensor, progress: float) -> State:
        """One step with momentum. `direction` is the users' mean clipped gradient, in units of the clip."""
        change = step_scale(state) * (1 - progress / 2) * self.newton_step(state, self.rate * direction)
        momentum = state.get(self.key("momentum"), torch.zeros_like(change)).lerp(change, 1 - MOMENTUM)
        return {**state, self.weights: state[self.weights] + momentum, self.key("momentum"): momentum}
