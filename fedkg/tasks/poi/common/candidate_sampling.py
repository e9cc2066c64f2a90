"""Chooses candidates from a scene: a weighted sample to learn from, or the likeliest to rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fedkg.tasks.poi.common.candidate_set import CandidateSet, PlaceIndex
from fedkg.tasks.poi.common.history import Array, History, latest

SAMPLED_KNOWN = 14
SAMPLED_NEW = 10
MAX_TARGETS = 128

Features: TypeAlias = Callable[[Array, Array], Array]
"""(rows, columns) -> [features, rows, candidates]"""


@dataclass(frozen=True)
class Examples:
    """Any leading axes, then one moment's candidates: first the known places, then the new ones."""

    known: Tensor
    new: Tensor
    context: Tensor
    weight: Tensor
    """What a candidate's odds are multiplied by. It is 0 for padding."""
    label: Tensor
    """Which candidate was visited."""

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(**{name: change(tensor) for name, tensor in self.tensors().items()})

    def __getitem__(self, rows: Tensor | slice) -> Self:
        if isinstance(rows, slice):
            return self.map(lambda tensor: tensor[rows])
        return self.map(lambda tensor: tensor.index_select(0, rows))

    def __len__(self) -> int:
        return len(self.label)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            **{field.name: torch.cat([getattr(p, field.name) for p in parts]) for field in fields(cls)}
        )


def joined(parts: Sequence[Examples]) -> Examples | None:
    return Examples.join(parts) if any(map(len, parts)) else None


def of_unit(
    rows: Mapping[str, Array], world: PlaceIndex, most: int, rng: np.random.Generator
) -> Examples | None:
    """Up to `most` examples from one user's rows and public knowledge alone."""
    rows = latest(rows)
    targets = np.sort(rng.permutation(targets_of(rows))[:most])
    if not len(targets):
        return None
    history = History.of(rows, world.places)
    scene = CandidateSet(history, history.moments(rows["time"][targets], rows["utc_offset"][targets]), world)
    visited = visited_columns(scene, targets)
    usable = np.flatnonzero(visited >= 0)
    return sample(scene, usable, visited[usable], rng) if len(usable) else None


def targets_of(rows: Mapping[str, Array]) -> Array:
    """The latest check-ins that have an earlier one to be predicted from."""
    return np.flatnonzero(rows["time"] > rows["time"][0])[-MAX_TARGETS:]


def visited_columns(scene: CandidateSet, targets: Array) -> Array:
    """The candidate that each moment's check-in went to, or -1 for a new place that was not on offer."""
    visit = scene.history.visit[targets]
    moments = np.arange(len(targets))
    pool, place = scene.place[scene.known :], scene.history.place[visit]
    at = np.minimum(np.searchsorted(pool, place), len(pool) - 1)
    offered = (pool[at] == place) & (scene.proposal[moments, at] > 0)
    return np.where(scene.habits.known[moments, visit], visit, np.where(offered, scene.known + at, -1))


def sample(
    scene: CandidateSet, rows: Array, visited: Array, rng: np.random.Generator, extra: Features | None = None
) -> Examples:
    """A few candidates a moment, weighted so that their softmax estimates the one over all candidates."""
    guess, proposal = scene.spread[rows], scene.proposal[rows]
    known, known_chance = _draw(guess, visited, SAMPLED_KNOWN, rng)
    new, new_chance = _draw(proposal, visited - scene.known, SAMPLED_NEW, rng)
    label = np.where(visited < scene.known, 0, SAMPLED_KNOWN)
    known_weight = np.divide(1, known_chance, out=np.zeros_like(known_chance), where=known_chance > 0)
    new_weight = np.take_along_axis(proposal, new, 1) * (new_chance > 0) / np.maximum(new_chance, 1e-30)
    return _gather(scene, rows, known, new, np.hstack([known_weight, new_weight]), label, extra)


def _draw(guess: Array, forced: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Priority sampling: `count` columns a row, `forced` first where it is one, and each one's chance."""
    rows, columns = guess.shape
    guess = np.hstack([guess, np.zeros((rows, max(count + 1 - columns, 0)), np.float32)])
    priority = guess / (1 - rng.random(guess.shape, np.float32))
    present = np.flatnonzero((forced >= 0) & (forced < columns))
    priority[present, forced[present]] = np.inf
    order = _largest(priority, count + 1)
    row = np.arange(rows)[:, None]
    threshold = np.maximum(priority[row, order[:, count:]], 1e-30)
    return np.minimum(order[:, :count], columns - 1), np.minimum(guess[row, order[:, :count]] / threshold, 1)


def _largest(values: Array, count: int) -> Array:
    return torch.from_numpy(values).topk(min(count, values.shape[1])).indices.numpy()


def likeliest(
    scene: CandidateSet, rows: Array, count: int, extra: Features | None = None, allowed: Array | None = None
) -> tuple[Examples, Array]:
    """All known places and the first guess's best `count` new ones, with their columns in the scene."""
    weight = np.hstack([scene.habits.known[rows], scene.proposal[rows]])
    if allowed is not None:
        weight = weight * allowed
    known = np.broadcast_to(np.arange(scene.known), (len(rows), scene.known))
    new = _largest(weight[:, scene.known :], count)
    columns = np.hstack([known, scene.known + new])
    weight = np.take_along_axis(weight, columns, 1)
    return _gather(scene, rows, known, new, weight, np.zeros(len(rows), np.int64), extra), columns


def _gather(
    scene: CandidateSet,
    rows: Array,
    known: Array,
    new: Array,
    weight: Array,
    label: Array,
    extra: Features | None,
) -> Examples:
    columns = np.hstack([known, scene.known + new])
    features = scene.surroundings(rows, columns)
    if extra is not None:
        features = np.concatenate([features, extra(rows, columns)])
    of_known = np.concatenate([scene.habits.of_places(rows, known), features[..., : known.shape[1]]])
    return Examples(
        known=_packed(of_known),
        new=_packed(features[..., known.shape[1] :]),
        context=torch.from_numpy(scene.context[rows]),
        weight=torch.from_numpy(weight),
        label=torch.from_numpy(label),
    )


def _packed(features: Array) -> Tensor:
    """Features last, at half the memory."""
    return torch.from_numpy(np.ascontiguousarray(features.transpose(1, 2, 0))).half()
