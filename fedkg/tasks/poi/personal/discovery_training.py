"""Fits the two discovery networks. One starts from a linear prior, and the other from the shared one."""

import numpy as np
import torch
from torch import Tensor

from fedkg.tasks.poi.common.discovery_set import PRIOR
from fedkg.tasks.poi.common.examples import Examples
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.network import log_weights
from fedkg.tasks.poi.common.scorer import SHARED_DISCOVERY, Scorer, cross_entropy, distillation_loss
from fedkg.tasks.poi.personal.discovery_features import FEATURES
from fedkg.tasks.poi.personal.optimising import minimise
from fedkg.tasks.poi.personal.ranker import DISCOVERY_ARCHITECTURE, PersonalRanker

DISCOVERY = Scorer(DISCOVERY_ARCHITECTURE)

# All of these are tuned.
EPOCHS = 5
RATE = 0.3
DECAY = 0.6
"""Weights decay towards their start, so a silo with few examples stays close to it."""
_SILO_PRIOR = {
    "log_visitors": 0.25,
    "busy_at_this_hour": 0.15,
    "moves_from_last_place": 0.2,
    "similar_users": 0.25,
    "recently_similar_users": 0.2,
    "trend_of_days": 0.15,
    "trend_of_weeks": 0.05,
}
_FURTHER = 0.7
"""The part of `_SILO_PRIOR` that is added to the shared network, which has made up for the rest."""
DISTILLATION = 0.5
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_SHARE_DEVIATION = 0.2
"""Of the Gaussian prior around the usual share, so that a few held-out check-ins cannot decide alone."""


def train(
    training: Examples | None,
    held_out: Examples | None,
    shared: Tensor | None,
    teacher: PersonalRanker | None,
    seed: int,
) -> tuple[Array, Array]:
    """Both networks' weights, and their blend. The second also tries PKD, if there is a `teacher`."""
    start = torch.stack([_untrained(seed), _untrained(seed + 1)])
    if shared is not None:
        further = [_FURTHER * _SILO_PRIOR.get(name, 0.0) for name in FEATURES]
        start[1] = DISCOVERY.widened(SHARED_DISCOVERY, shared, seed + 1)
        start[1] += DISCOVERY.linear(torch.zeros_like(start[1]), further)
    options = [_tuned(start, training, seed)]
    if teacher is not None and len(teacher.discovery):
        options.insert(0, torch.cat([options[0][:1], _tuned(start[1:], training, seed, teacher)]))
    usual = 0.5 if shared is None else 0.75
    outcomes = [(*_second_share(weights, held_out, usual), weights) for weights in options]
    _, share, weights = min(outcomes, key=lambda outcome: outcome[0])
    return weights.numpy(), np.array([1 - share, share], np.float32)


def adapted(networks: Array, training: Examples | None, seed: int) -> tuple[Array, Array]:
    """As `train` without a shared network, on a sample of the examples from another feature store.

    The first of the fitted `networks` is one start, since it has learnt from all of the silo's first visits.
    """
    start = torch.stack([torch.tensor(networks[0]), _untrained(seed + 1)])
    return _tuned(start, training, seed).numpy(), np.full(2, 0.5, np.float32)


def _untrained(seed: int) -> Tensor:
    return DISCOVERY.linear(
        DISCOVERY.start(seed), [(PRIOR | _SILO_PRIOR).get(name, 0.0) for name in FEATURES]
    )


def _tuned(
    start: Tensor, training: Examples | None, seed: int, teacher: PersonalRanker | None = None
) -> Tensor:
    if training is None:
        return start
    taught = prior = _prior(training)
    if teacher is not None:
        taught = training.scored_by(teacher.discovery_logits)

    def loss(change: Tensor, rows: Tensor) -> Tensor:
        batch, weight = training[rows], DISTILLATION * (teacher is not None)
        logits = prior[rows] + _logits(start + change, batch)
        return (
            distillation_loss(taught[rows], logits, batch.label.expand(len(start), -1), weight).mean(1).sum()
        )

    rng, zeros = torch.Generator().manual_seed(seed), torch.zeros_like(start)
    change, _ = minimise(loss, zeros, len(training), epochs=EPOCHS, rates=(RATE, 0), decay=DECAY, rng=rng)
    return start + change


def _logits(weights: Tensor, examples: Examples) -> Tensor:
    """Each network's residual. [networks, queries, candidates]"""
    return DISCOVERY(weights, examples.map(lambda tensor: tensor[None]))


def _prior(examples: Examples) -> Tensor:
    return torch.from_numpy(log_weights(examples.weight.numpy()))


def _second_share(weights: Tensor, held_out: Examples | None, usual: float) -> tuple[float, float]:
    """The held-out loss, and the second network's MAP weight. A corrupted shared network gets none."""
    if held_out is None:
        return 0.0, usual
    prior, (first, second) = _prior(held_out), _logits(weights, held_out)

    def error(share: float) -> float:
        loss = cross_entropy(prior + first.lerp(second, share), held_out.label).sum()
        return float(loss) + ((share - usual) / _SHARE_DEVIATION) ** 2 / 2

    return min((error(share), share) for share in _SHARES)
