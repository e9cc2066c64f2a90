"""Features with their labels, as tensors to train on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedkg.tasks.poi.common import place_profiles
from fedkg.tasks.poi.common.candidate_pool import CandidatePool, PlaceIndex
from fedkg.tasks.poi.common.candidate_sampling import is_target, sample, visited_columns
from fedkg.tasks.poi.common.candidate_set import CandidateSet, Features
from fedkg.tasks.poi.common.discovery_set import SHARED_REACH, DiscoverySet, sampled_discoveries
from fedkg.tasks.poi.common.history import Array, History


@dataclass(frozen=True)
class Examples:
    """`Features` with any leading axes, then one query's candidates, then the features."""

    known: Tensor
    new: Tensor
    context: Tensor
    weight: Tensor
    label: Tensor
    """Which candidate was visited, counting known places and then new ones."""

    @classmethod
    def of(cls, features: Features, label: Array) -> Self:
        known, new = (
            torch.from_numpy(each).permute(1, 2, 0).to(torch.half, memory_format=torch.contiguous_format)
            for each in (features.known, features.new)
        )
        context = np.ascontiguousarray(features.context.T)
        return cls(known, new, *map(torch.from_numpy, (context, features.weight, label)))

    def features(self) -> Features:
        known, new = (each.float().permute(2, 0, 1).numpy() for each in (self.known, self.new))
        return Features(known, new, self.context.numpy().T, self.weight.numpy())

    def scored_by(self, logits: Callable[[Features], Array]) -> Tensor:
        """In parts, since `Features` take twice the memory."""
        parts = (self[start : start + 2048].features() for start in range(0, len(self), 2048))
        return torch.from_numpy(np.concatenate(list(map(logits, parts))))

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(**{name: function(tensor) for name, tensor in self.tensors().items()})

    def __getitem__(self, rows: Tensor | slice) -> Self:
        if isinstance(rows, slice):
            return self.map(lambda tensor: tensor[rows])
        return self.map(lambda tensor: tensor.index_select(0, rows))

    def where(self, kept: Array) -> Self:
        return self[torch.from_numpy(np.flatnonzero(kept))]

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
    if (drawn := _targets(rows, place_index, limit, rng, first_visits=False)) is None:
        return None
    history, targets = drawn
    pool = CandidatePool(history, history.queries_at(targets), place_index)
    known, new = visited_columns(pool, targets)
    usable = np.flatnonzero((known >= 0) | (new >= 0))
    if not len(usable):
        return None
    choice, label = sample(pool, usable, known[usable], new[usable], rng)
    return Examples.of(CandidateSet(pool, choice).features(), label)


def discoveries_of_unit(
    rows: Mapping[str, Array],
    place_index: PlaceIndex,
    limit: int,
    rng: np.random.Generator,
    *,
    counted: bool = False,
) -> Examples | None:
    """As `of_unit`, for first visits. A user who was `counted` in the profiles is left out of them."""
    if (drawn := _targets(rows, place_index, limit, rng, first_visits=True)) is None:
        return None
    history, targets = drawn
    own = place_profiles.contribution(history, place_index.profiles.place) if counted else None
    pool = CandidatePool(
        history, history.queries_at(targets), place_index, own_profiles=own, reach=SHARED_REACH
    )
    choice, _ = sampled_discoveries(pool, np.arange(targets.size), visited_columns(pool, targets)[1], rng)
    if not len(choice.rows):
        return None
    return Examples.of(DiscoverySet(pool, choice).features(), np.zeros_like(choice.rows))


def _targets(
    rows: Mapping[str, Array],
    place_index: PlaceIndex,
    limit: int,
    rng: np.random.Generator,
    *,
    first_visits: bool,
) -> tuple[History, Array] | None:
    if rows["time"][0] == rows["time"][-1]:
        return None
    history = History.of_one(rows, place_index.places)
    targets = np.sort(rng.permutation(np.flatnonzero(is_target(history, first_visits=first_visits)))[:limit])
    return (history, targets[None]) if targets.size else None
