"""Turns a candidate set into the scorer's input: a weighted sample to train on, or the top ones to rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedkg.tasks.poi.common.candidate_set import CandidateSet, PlaceIndex
from fedkg.tasks.poi.common.history import Array, History, latest

# Tuned.
SAMPLED_KNOWN = 14
SAMPLED_NEW = 10
MAX_TARGETS = 128


@dataclass(frozen=True)
class Examples:
    """The scorer's input. Any leading axes, then one query's candidates: known places, then new ones."""

    known: Tensor
    new: Tensor
    context: Tensor
    weight: Tensor
    """The importance weight, which multiplies a candidate's odds. It is 0 for padding."""
    label: Tensor
    """Which candidate was visited."""

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(**{name: function(tensor) for name, tensor in self.tensors().items()})

    def __getitem__(self, rows: Tensor | slice) -> Self:
        if isinstance(rows, slice):
            return self.map(lambda tensor: tensor[rows])
        return self.map(lambda tensor: tensor.index_select(0, rows))

    def __len__(self) -> int:
        return len(self.label)


def joined(parts: Sequence[Examples]) -> Examples | None:
    if not any(map(len, parts)):
        return None
    return Examples(*map(torch.cat, zip(*(part.tensors().values() for part in parts), strict=True)))


def of_unit(
    rows: Mapping[str, Array], place_index: PlaceIndex, limit: int, rng: np.random.Generator
) -> Examples | None:
    """Up to `limit` examples from one user's rows and the public state alone."""
    rows = latest(rows)
    targets = np.sort(rng.permutation(targets_of(rows))[:limit])
    if not len(targets):
        return None
    history = History.of(rows, place_index.places)
    queries = history.queries(rows["time"][targets], rows["utc_offset"][targets])
    candidates = CandidateSet(history, queries, place_index)
    visited = visited_columns(candidates, targets)
    usable = np.flatnonzero(visited >= 0)
    return sample(candidates, usable, visited[usable], rng) if len(usable) else None


def targets_of(rows: Mapping[str, Array]) -> Array:
    """The check-ins to predict: the indices of the latest ones that have an earlier check-in."""
    return np.flatnonzero(rows["time"] > rows["time"][0])[-MAX_TARGETS:]


def visited_columns(candidates: CandidateSet, targets: Array) -> Array:
    """The candidate that each query's check-in went to, or -1 for a new place that was not retrieved."""
    visit = candidates.history.visit[targets]
    queries = np.arange(len(targets))
    pool, place = candidates.place[candidates.known :], candidates.history.place[visit]
    at = np.minimum(np.searchsorted(pool, place), len(pool) - 1)
    retrieved = (pool[at] == place) & (candidates.proposal[queries, at] > 0)
    new = np.where(retrieved, candidates.known + at, -1)
    return np.where(candidates.user.known[queries, visit], visit, new)


def sample(candidates: CandidateSet, rows: Array, visited: Array, rng: np.random.Generator) -> Examples:
    """Sampled softmax: a few candidates for each query, weighted to estimate the softmax over all."""
    proposal = candidates.proposal[rows]
    known, known_inclusion = _priority_sample(candidates.visit_share[rows], visited, SAMPLED_KNOWN, rng)
    new, new_inclusion = _priority_sample(proposal, visited - candidates.known, SAMPLED_NEW, rng)
    label = np.where(visited < candidates.known, 0, SAMPLED_KNOWN)
    known_weight = (known_inclusion > 0) / np.maximum(known_inclusion, 1e-30)
    new_weight = np.take_along_axis(proposal, new, 1) * (new_inclusion > 0) / np.maximum(new_inclusion, 1e-30)
    return _gather(candidates, rows, known, new, np.hstack([known_weight, new_weight]), label)


def _priority_sample(
    proposal: Array, forced: Array, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Priority sampling: `count` columns of each row, `forced` first, and their inclusion probabilities."""
    rows, columns = proposal.shape
    proposal = np.hstack([proposal, np.zeros((rows, max(count + 1 - columns, 0)), np.float32)])
    priority = proposal / (1 - rng.random(proposal.shape, np.float32))
    present = np.flatnonzero((forced >= 0) & (forced < columns))
    priority[present, forced[present]] = np.inf
    order = _largest(priority, count + 1)
    row = np.arange(rows)[:, None]
    threshold = np.maximum(priority[row, order[:, count:]], 1e-30)
    drawn = order[:, :count]
    return np.minimum(drawn, columns - 1), np.minimum(proposal[row, drawn] / threshold, 1)


def _largest(values: Array, count: int) -> Array:
    return torch.from_numpy(values).topk(min(count, values.shape[1])).indices.numpy()


def top_candidates(
    candidates: CandidateSet, rows: Array, count: int, allowed: Array | None = None
) -> tuple[Examples, Array]:
    """All known places and the `count` new ones that the proposal ranks first, with their columns."""
    weight = np.hstack([candidates.user.known[rows], candidates.proposal[rows]])
    if allowed is not None:
        weight = weight * allowed
    known = np.broadcast_to(np.arange(candidates.known), (len(rows), candidates.known))
    new = _largest(weight[:, candidates.known :], count)
    columns = np.hstack([known, candidates.known + new])
    weight = np.take_along_axis(weight, columns, 1)
    return _gather(candidates, rows, known, new, weight, np.zeros(len(rows), np.int64)), columns


def _gather(
    candidates: CandidateSet, rows: Array, known: Array, new: Array, weight: Array, label: Array
) -> Examples:
    columns = np.hstack([known, candidates.known + new])
    features = candidates.features(rows, columns)
    of_known = np.concatenate([candidates.user.features(rows, known), features[..., : known.shape[1]]])
    return Examples(
        known=_packed(of_known),
        new=_packed(features[..., known.shape[1] :]),
        context=torch.from_numpy(candidates.context[rows]),
        weight=torch.from_numpy(weight),
        label=torch.from_numpy(label),
    )


def _packed(features: Array) -> Tensor:
    """Moves the features to the last axis, and halves their memory."""
    return torch.from_numpy(np.ascontiguousarray(features.transpose(1, 2, 0))).half()
