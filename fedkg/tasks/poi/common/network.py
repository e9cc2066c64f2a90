"""The scorer's shape, its linear prior, and its forward pass in NumPy, so that answering needs no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fedkg.tasks.poi.common.candidate_set import CANDIDATE_FEATURES, CONTEXT_FEATURES, Features
from fedkg.tasks.poi.common.discovery_set import DISCOVERY_FEATURES
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.user_features import F32, USER_FEATURES

# The networks learn a residual to this tuned linear prior, so untrained ones already rank sensibly.
_PRIOR = {"visit_share": 1.4, "same_daypart": 0.3, "same_half_hour": 0.3, "follows_last_place": 0.3}
_PRIOR_WEIGHTS = np.array([_PRIOR.get(name, 0.0) for name in USER_FEATURES], F32)
_PRIOR_KNOWN, _PRIOR_NEW = -3.4, -1.0
PADDING_LOGIT = -1e4
_AT_ONCE = 1024
"""Candidates whose hidden units fit the processor's cache."""


@dataclass(frozen=True)
class Architecture:
    """Two MLPs with one hidden layer, for known and for new places. The weights are one flat vector."""

    known: int
    new: int
    """The hidden layer's width in each network. A network for discovery has none for known places."""
    extra: int = 0
    """How many features it reads beyond those of the shared track."""

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Per network: weights from features, from context, and to the score. Unit 0 is a skip connection."""
        new = len(CANDIDATE_FEATURES) + self.extra
        return [
            shape
            for hidden, features in ((self.known, len(USER_FEATURES) + new), (self.new, new))
            for units in [hidden and 1 + hidden]
            for shape in ((units, features), (units, 1 + len(CONTEXT_FEATURES)), (1, hidden))
        ]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def layers(self, weights: Array) -> list[Array]:
        parts = np.split(weights, np.cumsum(list(map(math.prod, self.shapes)))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]


SHARED_ARCHITECTURE = Architecture(known=12, new=6)
SHARED_DISCOVERY_ARCHITECTURE = Architecture(known=0, new=10, extra=len(DISCOVERY_FEATURES))


class Networks(NamedTuple):
    """Several MLPs side by side, so that one pass gives all their scores. Skip connections come first."""

    from_features: Array
    from_context: Array
    to_score: Array

    @classmethod
    def of(cls, networks: Sequence[Sequence[Array]]) -> Self:
        """Each is three of `Architecture.layers`. One with fewer features reads the first ones."""
        width = max(features.shape[1] for features, _, _ in networks)
        inputs = [np.hstack([f, np.zeros((len(f), width - f.shape[1]), F32), c]) for f, c, _ in networks]
        # SiLU(x) is h (1 + tanh h) for h = x / 2, which cannot overflow.
        stacked = np.vstack([*(each[:1] for each in inputs), *(each[1:] / 2 for each in inputs)])
        owner = np.repeat(np.arange(len(networks)), [len(each) - 1 for each in inputs])
        to_score = np.hstack([score for _, _, score in networks]) * (
            owner == np.arange(len(networks))[:, None]
        )
        return cls(stacked[:, :width].copy(), stacked[:, width:].copy(), to_score)

    def __call__(self, features: Array, context: Array) -> Array:
        """[networks, queries, candidates]"""
        count, (_, queries, candidates) = len(self.to_score), features.shape
        bias = (self.from_context[:, :1] + self.from_context[:, 1:] @ context)[..., None]
        scores = np.empty((count, queries, candidates), F32)
        step, width = _AT_ONCE // (candidates + 1) + 1, self.from_features.shape[1]
        for begin in range(0, queries * bool(candidates), step):
            some = slice(begin, begin + step)
            units = self.from_features @ features[:width, some].reshape(width, -1)
            units.reshape(len(units), -1, candidates)[:] += bias[:, some]
            hidden = np.tanh(units[count:])
            hidden += 1
            hidden *= units[count:]
            scores[:, some] = (units[:count] + self.to_score @ hidden).reshape(count, -1, candidates)
        return scores


def prior_logits(features: Features) -> Array:
    """The linear prior's logits plus the candidates' log importance weights."""
    logits = log_weights(features.weight)
    known = features.known.shape[2]
    logits[:, :known] += np.tensordot(_PRIOR_WEIGHTS, features.known[: len(USER_FEATURES)], 1) + _PRIOR_KNOWN
    logits[:, known:] += _PRIOR_NEW
    return logits


def log_weights(weight: Array) -> Array:
    logits: Array = np.log(weight, out=np.full(weight.shape, PADDING_LOGIT, F32), where=weight > 0)
    return logits


def log_sum_exp(logits: Array) -> Array:
    """Over the last axis, which is kept."""
    peak = logits.max(-1, keepdims=True)
    total: Array = peak + np.log(np.exp(logits - peak).sum(-1, keepdims=True))
    return total
