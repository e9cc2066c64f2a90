"""The generator: about a hundred weights, few enough to survive the noise at a thousand users.

A move is a time gap, then either a return to an earlier check-in, or a category and a displacement that
`walk` snaps to the catalogue. Every weight starts at zero and corrects a fixed prior, so an untrained
generator already makes plausible histories. Nothing in it belongs to one place or one category.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedkg.tasks.poi.stgan.spatial_index import Array, SpatialIndex
from fedkg.tasks.poi.stgan.trajectories import (
    CONTEXT_FEATURES,
    DAY,
    POSITION_FEATURE,
    RETURN_FEATURES,
    Trajectories,
    distance,
    scaled_distance,
    scaled_gap,
)

NAME = "generator"
GAP_EDGES = 30 * 2.0 ** np.arange(20)
"""Seconds: from half a minute to half a year."""
DISTANCE_EDGES = 10 * 2.5 ** np.arange(16)
"""Metres: from next door to another continent."""
_RHYTHM_FEATURES = 5
_COSINES = np.cos((np.arange(8, dtype=np.float32) + 0.5) * np.pi / 8)
# Recent and near places, at this hour, that once followed the last place. Seldom the last place itself.
_RETURN_PRIOR = (-0.3, -0.3, 0.3, 0.0, -0.5, 0.3, 0.0)


class Moves(Protocol):
    """What `describe_moves` returns, as tensors with any leading axes."""

    def __getitem__(self, name: str) -> Tensor: ...


class Losses(NamedTuple):
    """The negative log-likelihood of each move's three parts."""

    place: Tensor
    time: Tensor
    coordinate: Tensor

    def weighted(self) -> Tensor:
        # The recommenders learn most from which place comes next.
        return self.place + 0.7 * self.time + 0.7 * self.coordinate


def _zero_linear(inputs: int, outputs: int, *, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    for weights in layer.parameters():
        nn.init.zeros_(weights)
    return layer


class _Bins(nn.Module):
    """Logits over log-spaced bins: a level for each, which the context shifts and widens."""

    def __init__(self, centres: Array, tail: float, features: int) -> None:
        super().__init__()
        centre = torch.from_numpy(centres).float()
        self.prior = -tail * (1 + centre.square()).sqrt()
        self.shapes = torch.stack([2 * torch.tanh(centre), 2 * torch.exp(-centre.square())])
        self.levels = _zero_linear(1, len(centres), bias=False)
        self.tilt = _zero_linear(features, len(self.shapes))

    def forward(self, context: Tensor) -> Tensor:
        levels = self.levels(torch.full_like(context[..., :1], 2.0))
        logits: Tensor = self.prior + levels + self.tilt(context) @ self.shapes
        return logits


class Generator(nn.Module):
    """`timed` is a move's context followed by its gap.

    Opacus sees only layers, so a free weight is a layer with a constant input, whose size sets its pace.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gap = _Bins(scaled_gap(GAP_EDGES[:-1] * 2**0.5), 1.0, CONTEXT_FEATURES)
        self.rhythm = _zero_linear(1, _RHYTHM_FEATURES, bias=False)
        self.gates = _zero_linear(CONTEXT_FEATURES + 2, 1)
        self.taste = _zero_linear(1, 1, bias=False)
        self.pull = _zero_linear(1, 1, bias=False)
        self.return_prior = torch.tensor(_RETURN_PRIOR)
        self.pointer = _zero_linear(2, RETURN_FEATURES)
        self.distance = _Bins(scaled_distance(DISTANCE_EDGES[:-1] * 2.5**0.5), 2.0, CONTEXT_FEATURES + 2)

    def gap_logits(self, context: Tensor, rhythm: Tensor) -> Tensor:
        """Over one candidate gap from each bin."""
        weights = self.rhythm(torch.ones_like(context[..., :1]))
        logits: Tensor = self.gap(context) + (weights[..., None, :] @ rhythm)[..., 0, :]
        return logits

    def return_logit(self, timed: Tensor) -> Tensor:
        """For a return against a new place. Returns become likelier as a history grows."""
        logit: Tensor = self.gates(timed)[..., 0] + timed[..., POSITION_FEATURE]
        return logit

    def earlier_logits(self, timed: Tensor, options: Tensor) -> Tensor:
        """Over the user's earlier check-ins."""
        weights = self.return_prior + self.pointer(timed[..., CONTEXT_FEATURES:])
        logits: Tensor = (weights[..., None, :] @ options)[..., 0, :]
        return logits

    def taste_logit(self, timed: Tensor) -> Tensor:
        """For a new place in the category of one of the user's earlier check-ins, against any category."""
        logit: Tensor = self.taste(torch.full_like(timed[..., :1], 3.0))[..., 0] - 1
        return logit

    def direction_logits(self, timed: Tensor, away: Tensor) -> Tensor:
        """Over directions, by how far each would end from one of the user's earlier check-ins."""
        logits: Tensor = -(1 + self.pull(torch.full_like(timed[..., :1], 4.0))) * away
        return logits

    def forward(self, moves: Moves) -> Losses:
        timed, returned = moves["timed"], moves["returned"]
        time = _surprise(self.gap_logits(timed[..., :CONTEXT_FEATURES], moves["rhythm"]), moves["gap_bin"])
        gate = functional.binary_cross_entropy_with_logits(
            self.return_logit(timed), returned.float(), reduction="none"
        )
        # Several times faster than a masked logsumexp. The floor keeps new places and padding finite.
        odds = self.earlier_logits(timed, moves["options"]).clamp(-30, 30).exp()
        every, right = ((odds * moves[among]).sum(-1).clamp(min=1e-15) for among in ("earlier", "same_place"))
        which = every.log() - right.log()
        taste = torch.sigmoid(self.taste_logit(timed))
        category = -torch.log1p(taste * moves["familiarity"])
        direction = -self.direction_logits(timed, moves["away"]).log_softmax(-1)[..., 0]
        coordinate = _surprise(self.distance(timed), moves["distance_bin"]) + direction
        return Losses(gate + torch.where(returned, which, category), time, coordinate * ~returned)


def _surprise(logits: Tensor, chosen: Tensor) -> Tensor:
    return logits.logsumexp(-1) - logits.gather(-1, chosen[..., None])[..., 0]


def draw_within(edges: Array, bins: Array, rng: np.random.Generator) -> Array:
    """A log-uniform value from each of the given bins."""
    values: Array = edges[bins] * (edges[bins + 1] / edges[bins]) ** rng.random(bins.shape)
    return values


def bin_of(edges: Array, values: Array) -> Array:
    return np.searchsorted(edges[1:-1], values, "right")


def candidate_gaps(count: int, rng: np.random.Generator) -> Array:
    bins = np.arange(len(GAP_EDGES) - 1)
    return draw_within(GAP_EDGES, np.broadcast_to(bins, (count, len(bins))), rng)


def rhythm_of(angle: Array, gaps: Array) -> Array:
    """[moves, 5, bins] the hour at which each gap would end, and whether that is the hour it began."""
    turn = (gaps % DAY * (2 * np.pi / DAY)).astype(np.float32)
    end = angle[:, None] + turn
    waves = [np.cos(end), np.sin(end), np.cos(2 * end), np.sin(2 * end), np.cos(turn) * (gaps > DAY / 2)]
    return np.stack(waves, axis=1)


def with_gap(context: Array, gaps: Array) -> Array:
    gap = scaled_gap(gaps).astype(np.float32)[:, None]
    return np.concatenate([context, np.tanh(gap), np.exp(-gap * gap) - np.float32(0.5)], axis=1)


def describe_moves(
    trails: Trajectories, rows: Array, atlas: SpatialIndex, rng: np.random.Generator
) -> dict[str, Array]:
    """What the user could have done at each of these rows, and what they did."""
    gaps = trails.gaps(rows)
    gap_bin = bin_of(GAP_EDGES, gaps)
    candidates = candidate_gaps(len(rows), rng)
    candidates[np.arange(len(rows)), gap_bin] = gaps
    earlier, real = trails.earlier(rows)
    category = trails.category[rows]
    own_share = ((trails.category[earlier] == category[:, None]) & real).sum(1) / trails.position[rows]
    known = category >= 0
    familiarity = np.zeros(len(rows), np.float32)
    familiarity[known] = own_share[known] / atlas.category_share[category[known]] - 1
    return {
        "counts": np.ones(len(rows), np.float32),
        "timed": with_gap(trails.context(rows), gaps),
        "rhythm": rhythm_of(trails.angle[rows - 1], candidates),
        "gap_bin": gap_bin,
        "returned": trails.visits[rows] > 0,
        "options": trails.return_options(rows, earlier, trails.time[rows]),
        "earlier": real,
        "same_place": (trails.place[earlier] == trails.place[rows, None]) & real,
        "familiarity": familiarity,
        "distance_bin": bin_of(DISTANCE_EDGES, trails.distances(rows)),
        "away": _directions(trails, rows, rng),
    }


def _directions(trails: Trajectories, rows: Array, rng: np.random.Generator) -> Array:
    """How far from a random earlier check-in each move ended, and would have in other directions."""
    anchor = trails.point[:, rows - 1 - rng.integers(trails.position[rows])]
    step, before = trails.distances(rows)[:, None], distance(trails.point[:, rows - 1], anchor)[:, None]
    others = np.sqrt(np.square(step - before) + 2 * step * before * (1 - _COSINES))
    return scaled_distance(np.hstack([distance(trails.point[:, rows], anchor)[:, None], others]))


def as_tensors(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
