"""Scores ranked answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Accuracy:
    """All zero where there were no requests."""

    requests: int
    acc1: float
    acc10: float
    ndcg10: float


def gains(ranks: ArrayLike) -> NDArray[Any]:
    """Each request's NDCG@10. Ranks start at 1, and are infinite for a place that was not offered."""
    rank = np.asarray(ranks, float)
    gain: NDArray[Any] = (rank <= 10) / np.log2(rank + 1)
    return gain


def score(ranks: ArrayLike, new: ArrayLike) -> dict[str, Accuracy]:
    """For all requests, for revisits, and for those whose place was `new` to the user."""
    rank, fresh = np.asarray(ranks, float), np.asarray(new, bool)
    return {"all": _accuracy(rank), "revisits": _accuracy(rank[~fresh]), "new": _accuracy(rank[fresh])}


def _accuracy(rank: NDArray[Any]) -> Accuracy:
    hits = (rank == 1, rank <= 10, gains(rank))
    return Accuracy(len(rank), *(float(hit.sum()) / max(len(rank), 1) for hit in hits))
