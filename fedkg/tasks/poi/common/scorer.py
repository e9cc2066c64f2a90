"""The network that scores candidates, and its losses.

It has no embedding of places, only features. With so few weights it learns under noise, and in any city.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedkg.tasks.poi.common import network
from fedkg.tasks.poi.common.examples import Examples


@dataclass(frozen=True)
class Scorer:
    """The networks of an architecture in torch, for training."""

    architecture: network.Architecture

    @property
    def size(self) -> int:
        return self.architecture.size

    def layers(self, weights: Tensor) -> list[Tensor]:
        shapes = self.architecture.shapes
        parts = weights.split(list(map(math.prod, shapes)), -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]

    def start(self, seed: int, output: float = 0.0) -> Tensor:
        """Initial weights: random hidden units, whose output weights are +`output` and -`output` in turn."""
        weights = 0.1 * torch.randn(self.size, generator=torch.Generator().manual_seed(seed))
        layers = self.layers(weights)
        for features, context, to_score in (layers[:3], layers[3:]):
            features[:1] = context[:1] = 0
            to_score[0, ::2], to_score[0, 1::2] = output, -output
        return weights

    def linear(self, weights: Tensor, coefficients: Sequence[float]) -> Tensor:
        """`weights` with these coefficients of new places' features in the skip connection."""
        changed = weights.clone()
        self.layers(changed)[3][0] = torch.tensor(coefficients)
        return changed

    def widened(self, smaller: "Scorer", weights: Tensor, seed: int) -> Tensor:
        """Weights that reproduce the smaller scorer's logits, with further hidden units to train."""
        wide = self.start(seed)
        for layer, small in zip(self.layers(wide), smaller.layers(weights), strict=True):
            layer[: len(small)] = 0
            layer[: len(small), : small.shape[1]] = small
        return wide

    def __call__(self, weights: Tensor, examples: Examples) -> Tensor:
        """The residual to add to each candidate's `prior_logits`.

        Either `weights` is [size] and the examples are [queries, ...], or both have one more leading axis,
        along which the examples broadcast.
        """
        if weights.dim() == 1:
            return self(weights[None], examples.map(lambda tensor: tensor[None]))[0]
        context = functional.pad(examples.context, (1, 0), value=1.0)
        layers = self.layers(weights)
        new = _network(examples.new, context, layers[3:])
        if not self.architecture.known:
            return new
        return torch.cat([_network(examples.known, context, layers[:3]), new], -1)


SHARED = Scorer(network.SHARED_ARCHITECTURE)
SHARED_DISCOVERY = Scorer(network.SHARED_DISCOVERY_ARCHITECTURE)


def _network(features: Tensor, context: Tensor, layers: list[Tensor]) -> Tensor:
    from_features, from_context, to_score = layers
    features = features[..., : from_features.shape[-1]].float()
    units = (from_features @ features.flatten(1, 2).mT).unflatten(2, features.shape[1:3])
    units = units + (from_context @ context.mT)[..., None]
    skip, hidden = units.flatten(2).split([1, to_score.shape[-1]], 1)
    return torch.baddbmm(skip, to_score, functional.silu(hidden)).view(-1, *features.shape[1:3])


def prior_logits(examples: Examples) -> Tensor:
    return torch.from_numpy(network.prior_logits(examples.features()))


def cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    """One loss for each label, with the classes on the last axis."""
    return functional.cross_entropy(logits.flatten(0, -2), label.flatten(), reduction="none").view_as(label)


def kl_divergence(teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
    """The temperature-scaled KL divergence between logits, over the last axis."""
    target, output = (teacher / temperature).log_softmax(-1), (student / temperature).log_softmax(-1)
    return functional.kl_div(output, target, reduction="none", log_target=True).sum(-1) * temperature**2


def distillation_loss(teacher: Tensor, student: Tensor, label: Tensor, weight: float) -> Tensor:
    """`weight` x KL + (1 - `weight`) x cross-entropy, for each query."""
    loss = cross_entropy(student, label)
    return loss.lerp(kl_divergence(teacher, student), weight) if weight else loss
