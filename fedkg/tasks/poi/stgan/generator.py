"""The generator: about a hundred weights, few enough to survive the noise at a thousand users.

A move is a time gap, then either a return to an earlier check-in, or a category and a displacement that
`rollout` snaps to the catalogue. Every weight starts at zero and corrects a fixed prior, so an untrained
generator already makes plausible histories. Nothing in it belongs to one place or one category.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedkg.task.stage import Batch
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.scorer import cross_entropy
from fedkg.tasks.poi.stgan import trajectories
from fedkg.tasks.poi.stgan.spatial_index import SpatialIndex, spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import DAY, Trajectories, distance, scaled_distance, scaled_gap

NAME = "generator"
GAP_EDGES = 30 * 2.0 ** np.arange(20)
"""Seconds: from half a minute to half a year."""
DISTANCE_EDGES = 10 * 2.5 ** np.arange(16)
"""Metres: from next door to another continent."""
MAX_PAST = 64
"""A return is learnt as a choice among this many of the latest check-ins. A logit's weights are the same for
any subset of its options, so sampling can still offer them all."""
_CLOCK_FEATURES = 5
_COSINES = np.cos((np.arange(8, dtype=np.float32) + 0.5) * np.pi / 8)
_CONTEXT = len(trajectories.MOVE_CONTEXT)
_LOG_POSITION = list(trajectories.MOVE_CONTEXT).index("log_position")


class Losses(NamedTuple):
    """The negative log-likelihood of each move's three parts."""

    place: Tensor
    time: Tensor
    coordinate: Tensor

    def weighted(self) -> Tensor:
        # Tuned. The recommenders learn most from which place comes next.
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
    """`timed` is a move's context followed by two features of its gap. Layers' names are keys in the state.

    Opacus sees only layers, so a free weight is a layer with a constant input, which scales its learning
    rate.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gap = _Bins(scaled_gap(GAP_EDGES[:-1] * 2**0.5), 1.0, _CONTEXT)
        self.rhythm = _zero_linear(1, _CLOCK_FEATURES, bias=False)
        self.gates = _zero_linear(_CONTEXT + 2, 1)
        self.taste = _zero_linear(1, 1, bias=False)
        self.pull = _zero_linear(1, 1, bias=False)
        self.return_prior = torch.tensor(list(trajectories.RETURN_PRIOR.values()))
        self.pointer = _zero_linear(2, len(trajectories.RETURN_PRIOR))
        self.distance = _Bins(scaled_distance(DISTANCE_EDGES[:-1] * 2.5**0.5), 2.0, _CONTEXT + 2)

    def gap_logits(self, context: Tensor, clock: Tensor) -> Tensor:
        """Over one candidate gap from each bin."""
        weights = self.rhythm(torch.ones_like(context[..., :1]))
        logits: Tensor = self.gap(context) + (weights[..., None, :] @ clock)[..., 0, :]
        return logits

    def return_logit(self, timed: Tensor) -> Tensor:
        """For a return against a new place. Returns become likelier as a history grows."""
        logit: Tensor = self.gates(timed)[..., 0] + timed[..., _LOG_POSITION]
        return logit

    def earlier_logits(self, timed: Tensor, options: Tensor) -> Tensor:
        """Over the user's earlier check-ins."""
        weights = self.return_prior + self.pointer(timed[..., _CONTEXT:])
        logits: Tensor = (weights[..., None, :] @ options)[..., 0, :]
        return logits

    def category_logit(self, timed: Tensor) -> Tensor:
        """For a new place in the category of one of the user's earlier check-ins, against any category."""
        logit: Tensor = self.taste(torch.full_like(timed[..., :1], 3.0))[..., 0] - 1
        return logit

    def direction_logits(self, timed: Tensor, away: Tensor) -> Tensor:
        """Over directions, by how far each would end from one of the user's earlier check-ins."""
        logits: Tensor = -(1 + self.pull(torch.full_like(timed[..., :1], 4.0))) * away
        return logits

    def forward(self, moves: Batch | Mapping[str, Tensor]) -> Losses:
        """`moves` is what `move_features` returns, as tensors with any leading axes."""
        timed, returned = moves["timed"], moves["returned"]
        time = cross_entropy(self.gap_logits(timed[..., :_CONTEXT], moves["clock"]), moves["gap_bin"])
        gate = functional.binary_cross_entropy_with_logits(
            self.return_logit(timed), returned.float(), reduction="none"
        )
        # Several times faster than a masked logsumexp. The floor keeps new places and padding finite.
        odds = self.earlier_logits(timed, moves["options"]).clamp(-30, 30).exp()
        every, right = ((odds * moves[among]).sum(-1).clamp(min=1e-15) for among in ("earlier", "same_place"))
        which = every.log() - right.log()
        same_category = torch.sigmoid(self.category_logit(timed))
        category = -torch.log1p(same_category * moves["category_lift"])
        direction = -self.direction_logits(timed, moves["away"]).log_softmax(-1)[..., 0]
        coordinate = cross_entropy(self.distance(timed), moves["distance_bin"]) + direction
        return Losses(gate + torch.where(returned, which, category), time, coordinate * ~returned)


def draw_within(edges: Array, bins: Array, rng: np.random.Generator) -> Array:
    """A log-uniform value from each of the given bins."""
    values: Array = edges[bins] * (edges[bins + 1] / edges[bins]) ** rng.random(bins.shape)
    return values


def bin_of(edges: Array, values: Array) -> Array:
    return np.searchsorted(edges[1:-1], values, "right")


def candidate_gaps(count: int, rng: np.random.Generator) -> Array:
    bins = np.arange(len(GAP_EDGES) - 1)
    return draw_within(GAP_EDGES, np.broadcast_to(bins, (count, len(bins))), rng)


def clock_features(angle: Array, gaps: Array) -> Array:
    """Harmonics of the hour at which each gap would end, and its match to the start's. [moves, 5, bins]"""
    turn = (gaps % DAY * (2 * np.pi / DAY)).astype(np.float32)
    end = angle[:, None] + turn
    waves = [np.cos(end), np.sin(end), np.cos(2 * end), np.sin(2 * end), np.cos(turn) * (gaps > DAY / 2)]
    return np.stack(waves, axis=1)


def with_gap(context: Array, gaps: Array) -> Array:
    gap = scaled_gap(gaps).astype(np.float32)[:, None]
    return np.concatenate([context, np.tanh(gap), np.exp(-gap * gap) - np.float32(0.5)], axis=1)


def move_features(
    paths: Trajectories, rows: Array, index: SpatialIndex, rng: np.random.Generator
) -> dict[str, Array]:
    """The generator's inputs for the moves into these rows: the alternatives, and the one that was chosen."""
    gaps = paths.gaps(rows)
    gap_bin = bin_of(GAP_EDGES, gaps)
    candidates = candidate_gaps(len(rows), rng)
    candidates[np.arange(len(rows)), gap_bin] = gaps
    earlier, real = paths.earlier(rows)
    category = paths.category[rows]
    own_share = ((paths.category[earlier] == category[:, None]) & real).sum(1) / paths.position[rows]
    known = category >= 0
    category_lift = np.zeros(len(rows), np.float32)
    category_lift[known] = own_share[known] / index.category_share[category[known]] - 1
    earlier, real = earlier[:, :MAX_PAST], real[:, :MAX_PAST]
    same_place = (paths.place[earlier] == paths.place[rows, None]) & real
    return {
        "mask": np.ones(len(rows), np.float32),
        "timed": with_gap(paths.context(rows), gaps),
        "clock": clock_features(paths.angle[rows - 1], candidates),
        "gap_bin": gap_bin,
        "returned": paths.visits[rows] > 0,
        "options": paths.return_features(rows, earlier, paths.time[rows]),
        "earlier": real,
        # A return to an older check-in than these tells nothing about them.
        "same_place": np.where(same_place.any(1, keepdims=True), same_place, real),
        "category_lift": category_lift,
        "distance_bin": bin_of(DISTANCE_EDGES, paths.distances(rows)),
        "away": _directions(paths, rows, rng),
    }


def _directions(paths: Trajectories, rows: Array, rng: np.random.Generator) -> Array:
    """How far from a random earlier check-in each move ended, and would have in other directions."""
    anchor = paths.point[:, rows - 1 - rng.integers(paths.position[rows])]
    step, before = (paths.distances(rows)[:, None], distance(paths.point[:, rows - 1], anchor)[:, None])
    others = np.sqrt(np.square(step - before) + 2 * step * before * (1 - _COSINES))
    return scaled_distance(np.hstack([distance(paths.point[:, rows], anchor)[:, None], others]))


def move_tensors(
    paths: Trajectories, rows: Array, catalog: Catalog, rng: np.random.Generator
) -> dict[str, Tensor]:
    arrays = move_features(paths, rows, spatial_index_of(catalog), rng)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
