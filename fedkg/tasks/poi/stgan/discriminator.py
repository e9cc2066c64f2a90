"""The discriminator: scores each of a history's first moves, and classifies the history by their mean."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedkg.tasks.poi.common.history import Array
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
        rng = torch.Generator().manual_seed(0)
        nn.init.normal_(self.hidden.weight, std=0.5, generator=rng)
        nn.init.normal_(self.hidden.bias, std=0.5, generator=rng)
        nn.init.zeros_(self.score.weight)

    def forward(self, sequences: Tensor) -> Tensor:
        """[..., moves] each move's logit for "real", and zero for padding."""
        moves = sequences[..., 1:]
        scores: Tensor = self.score(torch.cat([torch.tanh(self.hidden(moves)), moves], -1))[..., 0]
        return scores * sequences[..., 0]


def first_moves(paths: Trajectories) -> Array:
    """The rows that the sequences are made of."""
    return np.flatnonzero((paths.position > 0) & (paths.position <= MOVES))


def slots(paths: Trajectories, rows: Array) -> tuple[Array, Array]:
    """For the rows of `first_moves`: their sequence, and their position in it."""
    step = paths.position[rows] - 1
    return np.cumsum(step == 0) - 1, step


def sequences_of(paths: Trajectories) -> Array:
    """[users with a move, MOVES, FEATURES]. The first feature is 1 for a move and 0 for padding."""
    rows = first_moves(paths)
    first = rows - paths.position[rows]
    features = [
        np.ones(len(rows)),  # The mask.
        *paths.move[:, rows],  # Gap, distance, and whether it is a return.
        2.0 * (paths.place[rows] == paths.place[rows - 1]),  # Stays at the same place.
        np.log1p(paths.visits[rows]) - 0.5,
        scaled_distance(distance(paths.point[:, rows], paths.point[:, first])),  # From the start.
        np.cos(paths.angle[rows]),
        np.sin(paths.angle[rows]),
    ]
    sequence, step = slots(paths, rows)
    sequences = np.zeros((np.count_nonzero(step == 0), MOVES, FEATURES), np.float32)
    sequences[sequence, step] = np.stack(features, axis=1)
    return sequences


def pair_loss(model: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    """[pairs] the binary cross-entropy of one real and one generated sequence."""
    pairs = torch.stack([real, fake], dim=1)
    logits = model(pairs).sum(-1) / pairs[..., 0].sum(-1).clamp(min=1)
    labels = logits.new_tensor([1, 0]).expand_as(logits)
    return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum(1)
