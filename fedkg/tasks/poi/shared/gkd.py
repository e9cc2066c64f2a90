"""Global knowledge distillation: on synthetic users, the last round's model steadies the new one."""

import numpy as np
import torch
from torch import Tensor

from fedkg.task.stage import State
from fedkg.tasks.poi.common.candidate_sampling import Examples, joined, of_unit
from fedkg.tasks.poi.common.candidate_set import PlaceIndex
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.scorer import SHARED, distillation_loss, prior_logits
from fedkg.tasks.poi.common.state_keys import WEIGHTS
from fedkg.tasks.poi.shared import natural_gradient
from fedkg.tasks.poi.stgan.rollout import sample_units

USERS = 300
TARGETS = 24
RATE = 0.15
KL_WEIGHT = 1.0


def synthetic_examples(state: State, catalog: Catalog, world: PlaceIndex, seed: int) -> Examples | None:
    rng = np.random.default_rng(seed)
    parts = (of_unit(unit.rows, world, TARGETS, rng) for unit in sample_units(state, catalog, USERS, seed))
    return joined([part for part in parts if part is not None])


def distil(state: State, teacher: Tensor, synthetic: Examples, progress: float) -> tuple[Tensor, Tensor]:
    """The student's weights after one natural gradient step, unless that raises its loss, and the loss.

    Early rounds change the model mostly by learning and late ones mostly by noise, so the step grows.
    """
    guess = prior_logits(synthetic)
    taught = guess + SHARED(teacher, synthetic)

    def loss(weights: Tensor) -> Tensor:
        return distillation_loss(
            taught, guess + SHARED(weights, synthetic), synthetic.label, KL_WEIGHT
        ).mean()

    student = state[WEIGHTS].clone().requires_grad_()
    before = loss(student)
    (gradient,) = torch.autograd.grad(before, student)
    tuned = state[WEIGHTS] + natural_gradient.move(
        state, RATE * progress**2 * gradient @ state[natural_gradient.BASIS]
    )
    after = loss(tuned)
    return (tuned, after) if after < before else (state[WEIGHTS], before.detach())
