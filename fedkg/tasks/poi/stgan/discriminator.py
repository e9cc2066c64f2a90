"""The discriminator: scores each move of a history's opening, and judges the opening by their mean."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedkg.tasks.poi.stgan.spatial_index import Array
from fedkg.tasks.poi.stgan.trajectories import Trajectories, distance, scaled_distance

NAME = "discriminator"
MOVES = 40
"""How many of a history's first moves make its sequence."""
FEATURES = 9
_WIDTH = 8


class Discriminator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(FEATURES - 1, _WIDTH)
        self.score = nn.Linear(_WIDTH + FEATURES - 1, 1, bias=False)
        draws = torch.Generator().manual_seed(0)
        nn.init.normal_(self.hidden.weight, std=0.5, generator=draws)
        nn.init.normal_(self.hidden.bias, std=0.5, generator=draws)
        nn.init.zeros_(self.score.weight)

    def forward(self, sequences: Tensor) -> Tensor:
        """[..., moves] each move's logit for "real", and zero for padding."""
        moves = sequences[..., 1:]
        scores: Tensor = self.score(torch.cat([torch.tanh(self.hidden(moves)), moves], -1))[..., 0]
        return scores * sequences[..., 0]


def opening(trails: Trajectories) -> Array:
    """The rows that the sequences are made of."""
    return np.flatnonzero((trails.position > 0) & (trails.position <= MOVES))


def slots(trails: Trajectories, rows: Array) -> tuple[Array, Array]:
    """For the rows of `opening`: their sequence, and their place in it."""
    step = trails.position[rows] - 1
    return np.cumsum(step == 0) - 1, step


def sequences_of(trails: Trajectories) -> Array:
    """[users with a move, MOVES, FEATURES]. The first feature is 1 for a move and 0 for padding."""
    rows = opening(trails)
    first = rows - trails.position[rows]
    features = [
        np.ones(len(rows)),
        *trails.move[:, rows],
        np.where(trails.place[rows] == trails.place[rows - 1], 2.0, 0.0),
        np.log1p(trails.visits[rows]) - 0.5,
        scaled_distance(distance(trails.point[:, rows], trails.point[:, first])),
        np.cos(trails.angle[rows]),
        np.sin(trails.angle[rows]),
    ]
    sequence, step = slots(trails, rows)
    sequences = np.zeros((np.count_nonzero(step == 0), MOVES, FEATURES), np.float32)
    sequences[sequence, step] = np.stack(features, axis=1)
    return sequences


def pair_loss(model: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    """[pairs] the binary cross-entropy of one real and one generated sequence."""
    pairs = torch.stack([real, fake], dim=1)
    logits = model(pairs).sum(-1) / pairs[..., 0].sum(-1).clamp(min=1)
    return functional.softplus(-logits[:, 0]) + functional.softplus(logits[:, 1])
