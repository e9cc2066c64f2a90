"""The generator's policy-gradient step. It reads synthetic histories only, so it costs no budget."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedkg.task.optimisers import step_scale, weights_of, with_weights
from fedkg.task.stage import State
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.stgan import discriminator, generator
from fedkg.tasks.poi.stgan.rollout import sample_trajectories
from fedkg.tasks.poi.stgan.trajectories import Trajectories

_HORIZON = 4
"""A move's reward covers this many moves, starting with itself."""
_RATE = 0.5  # Tuned, like the horizon and the step's norm.
_MAX_STEP_NORM = 0.04


def sample_fakes(state: State, catalog: Catalog, users: int, rng: np.random.Generator) -> Trajectories:
    return sample_trajectories(state, catalog, users, rng, discriminator.MOVES + 1)


def flat_gradient(loss: Tensor, module: nn.Module) -> Tensor:
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(module.parameters()))])


@torch.no_grad()
def action_values(state: State, fakes: Trajectories) -> Tensor:
    """For each of the fakes' first moves, the discriminator's probability of "real" over the horizon."""
    sequences = torch.from_numpy(discriminator.sequences_of(fakes))
    scores = with_weights(discriminator.Discriminator(), state, discriminator.NAME)(sequences)
    ahead = functional.pad(torch.stack([scores, sequences[..., 0]]), (0, _HORIZON - 1))
    total, moves = ahead.unfold(-1, _HORIZON, 1).sum(-1)
    slots = discriminator.slots(fakes, discriminator.first_moves(fakes))
    return torch.sigmoid(total / moves.clamp(min=1))[slots]


def policy_gradient(
    state: State, catalog: Catalog, fakes: Trajectories, rng: np.random.Generator
) -> tuple[dict[str, Tensor], Tensor]:
    """The generator's weights after one REINFORCE step on its own `fakes`, and their adversarial loss."""
    rows = discriminator.first_moves(fakes)
    if not len(rows):
        return {}, torch.tensor(0.0)
    model = with_weights(generator.Generator(), state, generator.NAME)
    values = action_values(state, fakes)
    log_loss = sum(model(generator.move_tensors(fakes, rows, catalog, rng)))
    # Not Adam, which would move as far for a discriminator that has learnt nothing but noise.
    move = _RATE * flat_gradient(((values - values.mean()) * log_loss).mean(), model)
    move *= (_MAX_STEP_NORM / move.norm()).clamp(max=1).nan_to_num(0)
    weights = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(weights - step_scale(state) * move, model.parameters())
    return weights_of(model, generator.NAME), -values.clamp(min=1e-6).log().mean()
