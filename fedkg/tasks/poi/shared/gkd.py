"""Global knowledge distillation (GKD): on synthetic users, the last round's scorer teaches the new one."""

import numpy as np
import torch
from torch import Tensor

from fedkg.task.stage import State
from fedkg.tasks.poi.common.candidate_pool import PlaceIndex
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.examples import Examples, joined, of_unit
from fedkg.tasks.poi.common.scorer import SHARED, kl_divergence, prior_logits
from fedkg.tasks.poi.common.state_keys import WEIGHTS
from fedkg.tasks.poi.shared import natural_gradient
from fedkg.tasks.poi.stgan.rollout import sample_units

# Tuned.
USERS = 150
TARGETS = 24
RATE = 0.15


def synthetic_examples(state: State, catalog: Catalog, place_index: PlaceIndex, seed: int) -> Examples | None:
    rng = np.random.default_rng(seed)
    units = sample_units(state, catalog, USERS, seed)
    parts = (of_unit(unit.rows, place_index, TARGETS, rng) for unit in units)
    return joined([part for part in parts if part is not None])


def distil(state: State, teacher: Tensor, synthetic: Examples, progress: float) -> tuple[Tensor, Tensor]:
    """Takes one natural gradient step, and keeps it if the loss falls. Returns the weights and their loss.

    Early rounds change the model mostly by learning and late ones mostly by noise, so the step grows.
    """
    prior = prior_logits(synthetic)
    target = prior + SHARED(teacher, synthetic)

    def loss(weights: Tensor) -> Tensor:
        # No cross-entropy term: the generator's own choices of place make the scorer worse.
        return kl_divergence(target, prior + SHARED(weights, synthetic)).mean()

    student = state[WEIGHTS].clone().requires_grad_()
    before = loss(student)
    (gradient,) = torch.autograd.grad(before, student)
    in_basis = RATE * progress**2 * gradient @ state[natural_gradient.BASIS]
    tuned = state[WEIGHTS] + natural_gradient.newton_step(state, in_basis)
    after = loss(tuned)
    return (tuned, after) if after < before else (state[WEIGHTS], before.detach())
