"""Trains SASRec on some check-ins, with or without a teacher."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedkg.tasks.poi.baselines.sasrec import WINDOW, SasRec
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.scorer import kl_divergence
from fedkg.tasks.poi.data.check_ins import CheckIns

_NEGATIVES = 32
_BATCH = 32
_TEMPERATURE = 2.0
# Tuned. With Adam's usual epsilon, a place's embedding moves as far in every silo that only draws it as a
# negative as in the silo where people go there, and the average forgets it.
_EPSILON = 5e-3


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    positives: Tensor
    """The token that came next, or 0."""
    negatives: Tensor
    unvisited: Tensor
    """Which of the negatives count: those that the user has never visited."""


class Sequences:
    """Histories cut into windows that overlap by one check-in, so that every move is a target once."""

    def __init__(self, tables: list[CheckIns], catalog: Catalog) -> None:
        token = np.concatenate([table.match(catalog) + 1 for table in tables]).astype(np.int64)
        lengths = np.concatenate([np.diff(table.starts) for table in tables])
        ends = np.cumsum(lengths)
        windows = [
            (user, max(end - WINDOW - 1, last - length), end)
            for user, (last, length) in enumerate(zip(ends, lengths, strict=True))
            for end in range(last, last - length + 1, -WINDOW)
        ]
        self._user, begin, end = np.array(windows, np.int64).reshape(-1, 3).T
        self._length = end - begin
        rows = begin[:, None] + np.arange(WINDOW + 1)
        self._tokens = np.where(rows < end[:, None], token.take(rows, mode="clip"), 0)
        self._vocabulary = len(catalog) + 1
        self._visits = np.unique(np.repeat(np.arange(len(lengths)), lengths) * self._vocabulary + token)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """One epoch. Windows of similar length are batched together, which avoids most padding."""
        order = np.argsort(self._length * rng.uniform(0.8, 1.2, len(self._length)))
        for start in rng.permutation(np.arange(0, len(order), _BATCH)):
            some = order[start : start + _BATCH]
            tokens = torch.from_numpy(self._tokens[some, : self._length[some].max()])
            negatives = rng.integers(1, self._vocabulary, (len(some), _NEGATIVES))
            keys = self._user[some, None] * self._vocabulary + negatives
            unvisited = self._visits.take(np.searchsorted(self._visits, keys), mode="clip") != keys
            yield Batch(tokens[:, :-1], tokens[:, 1:], *map(torch.from_numpy, (negatives, unvisited)))


def _mean(losses: Tensor, batch: Batch) -> Tensor:
    targets = batch.positives > 0
    return (losses * targets).sum() / targets.sum().clamp(min=1)


def binary_cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    """-mean log sigmoid(positive) - mean log(1 - sigmoid(negative))."""
    weights = batch.unvisited / batch.unvisited.sum(1, keepdim=True).clamp(min=1)
    negative = (functional.softplus(logits[..., 1:]) @ weights[..., None])[..., 0]
    return _mean(functional.softplus(-logits[..., 0]) + negative, batch)


def train_epochs(
    model: SasRec,
    sequences: Sequences,
    rng: np.random.Generator,
    *,
    rate: float,
    epochs: int = 1,
    teacher: SasRec | None = None,
    distillation: float = 0.0,
) -> float:
    """Train in place on `distillation` x KL + (1 - `distillation`) x BCE. Returns the last loss."""
    optimiser = torch.optim.Adam(model.parameters(), lr=rate, betas=(0.9, 0.98), eps=_EPSILON, fused=True)
    torch_rng = torch.Generator().manual_seed(int(rng.integers(2**31)))
    losses: list[float] = []
    for _ in range(epochs):
        losses.clear()
        for batch in sequences.batches(rng):
            logits = model.score(model(batch.tokens, torch_rng), batch.positives, batch.negatives)
            loss = binary_cross_entropy(logits, batch)
            if teacher is not None:
                with torch.no_grad():
                    target = teacher.score(teacher(batch.tokens), batch.positives, batch.negatives)
                loss = loss.lerp(_mean(kl_divergence(target, logits, _TEMPERATURE), batch), distillation)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return float(np.mean(losses)) if losses else float("nan")
