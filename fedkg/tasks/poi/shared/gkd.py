"""Global knowledge distillation (GKD): on synthetic users, the last round's scorer teaches the new one."""

import torch
from torch import Tensor

from fedkg.task.stage import State
from fedkg.tasks.poi.common.examples import Examples
from fedkg.tasks.poi.common.scorer import kl_divergence, prior_logits
from fedkg.tasks.poi.shared.natural_gradient import NaturalGradient

RATE = 0.15  # Tuned.


def distil(
    optimiser: NaturalGradient, state: State, teacher: Tensor, synthetic: Examples, progress: float
) -> tuple[Tensor, Tensor]:
    """Takes one natural gradient step, and keeps it if the loss falls. Returns the weights and their loss.

    Early rounds change the model mostly by learning and late ones mostly by noise, so the step grows.
    """
    prior = prior_logits(synthetic)
    target = prior + optimiser.scorer(teacher, synthetic)

    def loss(weights: Tensor) -> Tensor:
        # No cross-entropy term: the generator's own choices of place make the scorer worse.
        return kl_divergence(target, prior + optimiser.scorer(weights, synthetic)).mean()

    student = state[optimiser.weights].clone().requires_grad_()
    before = loss(student)
    (gradient,) = torch.autograd.grad(before, student)
    in_basis = RATE * progress**2 * gradient @ state[optimiser.basis]
    tuned = state[optimiser.weights] + optimiser.newton_step(state, in_basis)
    after = loss(tuned)
    return (tuned, after) if after < before else (state[optimiser.weights], before.detach())
