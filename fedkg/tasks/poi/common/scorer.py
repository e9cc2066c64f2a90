"""The network that scores candidates, and its losses.

It knows no place by name: it sees only features, so noise cannot drown it and any two silos can share it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedkg.tasks.poi.common.candidate_sampling import Examples
from fedkg.tasks.poi.common.candidate_set import CONTEXT, SURROUNDINGS
from fedkg.tasks.poi.common.user_features import HABITS

# A network only corrects this rule of thumb, so an untrained one already recommends sensibly.
_RULE = {"usual": 1.4, "daypart": 0.3, "minute": 0.3, "follows": 0.3}
_RULE_WEIGHTS = torch.tensor([_RULE.get(name, 0.0) for name in HABITS])
_RULE_KNOWN, _RULE_NEW = -3.4, -1.0
_NEVER = -1e4
_TEMPERATURE = 1.0


@dataclass(frozen=True)
class Scorer:
    """Two small networks, for known and for new places. Their weights are one flat vector, kept elsewhere."""

    known: int
    new: int
    """How many hidden units each has."""
    extra: int = 0
    """Features beyond those of the shared track."""

    @property
    def _shapes(self) -> list[tuple[int, int]]:
        """Per network: from the features, from the context, and to the score. Unit 0 is a linear shortcut."""
        new = len(SURROUNDINGS) + self.extra
        return [
            shape
            for hidden, features in ((self.known, len(HABITS) + new), (self.new, new))
            for shape in ((1 + hidden, features), (1 + hidden, 1 + len(CONTEXT)), (1, hidden))
        ]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._shapes))

    def _layers(self, weights: Tensor) -> list[Tensor]:
        parts = weights.split(list(map(math.prod, self._shapes)), -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def start(self, seed: int, output: float = 0.0) -> Tensor:
        """Random hidden units, which count `output` towards the score with alternating signs."""
        weights = 0.1 * torch.randn(self.size, generator=torch.Generator().manual_seed(seed))
        layers = self._layers(weights)
        for features, context, to_score in (layers[:3], layers[3:]):
            features[0] = context[0] = 0
            to_score[0, ::2], to_score[0, 1::2] = output, -output
        return weights

    def widened(self, smaller: "Scorer", weights: Tensor, seed: int) -> Tensor:
        """Weights that give the smaller scorer's scores, with room to learn more."""
        wide = self.start(seed)
        for layer, small in zip(self._layers(wide), smaller._layers(weights), strict=True):
            layer[: len(small)] = 0
            layer[: len(small), : small.shape[1]] = small
        return wide

    def __call__(self, weights: Tensor, examples: Examples) -> Tensor:
        """What to add to each candidate's `prior_logits`.

        Either `weights` is [size] and the examples are [moments, ...], or both have a first axis more.
        """
        if weights.dim() == 1:
            return self(weights[None], examples.map(lambda tensor: tensor[None]))[0]
        context = functional.pad(examples.context, (1, 0), value=1.0)
        layers = self._layers(weights)
        return torch.cat(
            [_network(examples.known, context, layers[:3]), _network(examples.new, context, layers[3:])], -1
        )


SHARED = Scorer(known=12, new=6)


def _network(features: Tensor, context: Tensor, layers: list[Tensor]) -> Tensor:
    from_features, from_context, to_score = layers
    features = features[..., : from_features.shape[-1]].float()
    units = (from_features @ features.flatten(1, 2).mT).unflatten(2, features.shape[1:3])
    units = units + (from_context @ context.mT)[..., None]
    shortcut, hidden = units.flatten(2).split([1, to_score.shape[-1]], 1)
    return torch.baddbmm(shortcut, to_score, functional.silu(hidden)).view(features.shape[:3])


def prior_logits(examples: Examples) -> Tensor:
    """Logits from the rule of thumb and the candidates' weights."""
    known = examples.known[..., : len(HABITS)].float() @ _RULE_WEIGHTS + _RULE_KNOWN
    rule = torch.cat([known, torch.full(examples.new.shape[:-1], _RULE_NEW)], -1)
    return rule + examples.weight.log().clamp(min=_NEVER)


def surprise(logits: Tensor, label: Tensor) -> Tensor:
    """The negative log-likelihood of the visited place, for each moment."""
    return -logits.log_softmax(-1).gather(-1, label[..., None])[..., 0]


def divergence(teacher: Tensor, student: Tensor, temperature: float) -> Tensor:
    """The temperature-scaled KL divergence over the last axis."""
    taught, learnt = (teacher / temperature).log_softmax(-1), (student / temperature).log_softmax(-1)
    return (taught.exp() * (taught - learnt)).sum(-1) * temperature**2


def distillation_loss(teacher: Tensor, student: Tensor, label: Tensor, weight: float) -> Tensor:
    """`weight` x KL + (1 - `weight`) x surprise, for each moment."""
    loss = surprise(student, label)
    return loss.lerp(divergence(teacher, student, _TEMPERATURE), weight) if weight else loss
