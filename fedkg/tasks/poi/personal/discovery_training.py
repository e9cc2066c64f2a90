"""Fits the two discovery networks. One starts from a linear prior, and the other from the shared scorer."""

import numpy as np
import torch
from torch import Tensor

from fedkg.tasks.poi.common.examples import Examples
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.network import log_weights
from fedkg.tasks.poi.common.scorer import SHARED, Scorer, cross_entropy
from fedkg.tasks.poi.personal.discovery_features import FEATURES
from fedkg.tasks.poi.personal.optimising import minimise
from fedkg.tasks.poi.personal.ranker import DISCOVERY_ARCHITECTURE

DISCOVERY = Scorer(DISCOVERY_ARCHITECTURE)

# All of these are tuned.
EPOCHS = 5
RATE = 0.3
DECAY = 0.6
"""Weights decay towards their start, so a silo with few examples stays close to it."""
_PRIOR = {
    "log_gravity": -0.7,
    "log_km": -0.1,
    "log_km_soon_after": -1.1,
    "log_km_by_usual_move": 0.15,
    "same_building": -0.3,
    "log_popularity": 0.45,
    "rarely_visited": 0.5,
    "log_visitors": 0.25,
    "popularity_by_usual": 0.25,
    "block_popularity": -0.25,
    "district_popularity": -0.35,
    "category_preference": 0.25,
    "category_at_this_hour": 0.45,
    "district_at_this_hour": 0.4,
    "busy_at_this_hour": 0.3,
    "moves_from_last_place": 0.2,
    "similar_users": 0.25,
    "recently_similar_users": 0.2,
    "places_in_block": 0.3,
    "places_in_street": 0.2,
    "visits_in_street_today": 0.15,
    "trend_of_days": 0.15,
    "trend_of_weeks": 0.05,
}
_SHARES = (0.0, 0.25, 0.5, 0.75)
_SHARE_DEVIATION = 0.2
"""Of the Gaussian prior around a half, so that a few held-out check-ins cannot decide alone."""


def train(
    training: Examples | None, held_out: Examples | None, shared: Tensor | None, seed: int
) -> tuple[Array, Array]:
    """Both networks' weights, and their blend."""
    start = torch.stack([DISCOVERY.start(seed), DISCOVERY.start(seed + 1)])
    DISCOVERY.layers(start)[3][:, 0] = torch.tensor([_PRIOR.get(name, 0.0) for name in FEATURES])
    if shared is not None:
        start[1] = DISCOVERY.widened(SHARED, shared, seed + 1)
    weights = start
    if training is not None:
        prior = _prior(training)

        def loss(change: Tensor, rows: Tensor) -> Tensor:
            batch = training[rows]
            logits = prior[rows] + DISCOVERY.new_logits(start + change, batch)
            return cross_entropy(logits, batch.label.expand(2, -1)).mean(1).sum()

        rng, zeros = torch.Generator().manual_seed(seed), torch.zeros_like(start)
        weights = (
            start
            + minimise(loss, zeros, len(training), epochs=EPOCHS, rates=(RATE, 0), decay=DECAY, rng=rng)[0]
        )
    share = 0.5 if held_out is None else _shared_share(weights, held_out)
    return weights.numpy(), np.array([1 - share, share], np.float32)


def _prior(examples: Examples) -> Tensor:
    return torch.from_numpy(log_weights(examples.weight.numpy()))


def _shared_share(weights: Tensor, held_out: Examples) -> float:
    """The second network's MAP weight. A corrupted shared scorer gets none."""
    prior, (first, second) = _prior(held_out), DISCOVERY.new_logits(weights, held_out)

    def error(share: float) -> float:
        loss = cross_entropy(prior + first.lerp(second, share), held_out.label).sum()
        return float(loss) + ((share - 0.5) / _SHARE_DEVIATION) ** 2 / 2

    return min(_SHARES, key=error)
