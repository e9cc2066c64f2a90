"""Ranking metrics: Acc@1, Acc@10 and NDCG@10."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedkg.tasks.poi.common.history import Array


@dataclass(frozen=True)
class Accuracy:
    """All zero where there were no requests."""

    requests: int
    acc1: float
    acc10: float
    ndcg10: float


Validation = Mapping[str, Mapping[str, Accuracy]]
"""The result of `score` for each recommender."""


def acc1_scores(validation: Validation) -> dict[str, float]:
    return {name: of["all"].acc1 if of["all"].requests else np.nan for name, of in validation.items()}


def rank_of(truth: str, places: Sequence[str]) -> float:
    return places.index(truth) + 1 if truth in places else np.inf


def gains(ranks: ArrayLike) -> Array:
    """Each request's NDCG@10. Ranks start at 1, and are infinite for a place that was not ranked."""
    rank = np.asarray(ranks, float)
    gain: Array = (rank <= 10) / np.log2(rank + 1)
    return gain


def score(ranks: ArrayLike, new: ArrayLike) -> dict[str, Accuracy]:
    """For all requests, for revisits, and for those whose place was `new` to the user."""
    rank, fresh = np.asarray(ranks, float), np.asarray(new, bool)
    return {"all": _accuracy(rank), "revisits": _accuracy(rank[~fresh]), "new": _accuracy(rank[fresh])}


def _accuracy(rank: Array) -> Accuracy:
    hits = (rank == 1, rank <= 10, gains(rank))
    return Accuracy(len(rank), *(float(hit.sum()) / max(len(rank), 1) for hit in hits))
