"""The generator's half of the third phase. It reads synthetic histories only, so it costs no budget."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedkg.task.optimisers import weights_of, with_weights
from fedkg.task.stage import State
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.stgan import discriminator, generator
from fedkg.tasks.poi.stgan.rollout import sample_trajectories
from fedkg.tasks.poi.stgan.spatial_index import spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import Trajectories

_HORIZON = 4
"""An action is valued by the stretch of this many moves that it begins."""
_RATE = 0.5
_LONGEST_MOVE = 0.04


def sample_fakes(state: State, catalog: Catalog, users: int, rng: np.random.Generator) -> Trajectories:
    return sample_trajectories(state, catalog, users, rng, discriminator.MOVES + 1)


def flat_gradient(loss: Tensor, module: nn.Module) -> Tensor:
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(module.parameters()))])


@torch.no_grad()
def action_values(state: State, fakes: Trajectories) -> Tensor:
    """For each move of the fakes' openings, the discriminator's probability of "real"."""
    sequences = torch.from_numpy(discriminator.sequences_of(fakes))
    scores = with_weights(discriminator.Discriminator(), state, discriminator.NAME)(sequences)
    ahead = functional.pad(torch.stack([scores, sequences[..., 0]]), (0, _HORIZON - 1))
    total, moves = ahead.unfold(-1, _HORIZON, 1).sum(-1)
    return torch.sigmoid(total / moves.clamp(min=1))[discriminator.slots(fakes, discriminator.opening(fakes))]


def policy_gradient(
    state: State, catalog: Catalog, fakes: Trajectories, rng: np.random.Generator
) -> tuple[dict[str, Tensor], Tensor]:
    """The generator's weights after one REINFORCE step on its own `fakes`, and their adversarial loss."""
    rows = discriminator.opening(fakes)
    if not len(rows):
        return {}, torch.tensor(0.0)
    model = with_weights(generator.Generator(), state, generator.NAME)
    values = action_values(state, fakes)
    surprise = sum(
        model(generator.as_tensors(generator.describe_moves(fakes, rows, spatial_index_of(catalog), rng)))
    )
    # Not Adam, which would move as far for a discriminator that has learnt nothing but noise.
    move = _RATE * flat_gradient(((values - values.mean()) * surprise).mean(), model)
    move *= (_LONGEST_MOVE / move.norm()).clamp(max=1).nan_to_num(0)
    weights = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(weights - move, model.parameters())
    return weights_of(model, generator.NAME), -values.clamp(min=1e-6).log().mean()
