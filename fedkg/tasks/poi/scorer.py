"""The network that scores candidates, and its losses.

It knows no place by name: it sees only features, so noise cannot drown it and any two silos can share it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedkg.tasks.poi.examples import Examples
from fedkg.tasks.poi.habits import HABITS
from fedkg.tasks.poi.scene import CONTEXT, SURROUNDINGS

# A network only corrects this rule of thumb, so an untrained one already recommends sensibly.
_RULE = {"usual": 1.4, "daypart": 0.3, "minute": 0.3, "follows": 0.3}
_RULE_WEIGHTS = torch.tensor([_RULE.get(name, 0.0) for name in HABITS])
_RULE_KNOWN, _RULE_NEW = -3.4, -1.0
_NEVER = -1e4


@dataclass(frozen=True)
class Shape:
    known: int
    """Hidden units for places that the user knows."""
    new: int
    extra: int = 0
    """Features beyond those of the shared track."""


SHARED = Shape(known=8, new=4)


class _Head(nn.Module):
    def __init__(self, features: int, hidden: int, draws: torch.Generator) -> None:
        super().__init__()
        self.features = nn.Linear(features, hidden, bias=False)
        self.context = nn.Linear(len(CONTEXT), hidden)
        self.output = nn.Linear(hidden, 1, bias=False)
        self.direct = nn.Linear(features, 1, bias=False)
        self.level = nn.Linear(len(CONTEXT), 1)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.zero_()
            self.features.weight.normal_(0, 0.15, generator=draws)
            self.context.weight.normal_(0, 0.15, generator=draws)
            # Twins with opposite signs cancel, so the first scores are zero while the first gradients are not.
            for layer in (self.features, self.context):
                layer.weight[1::2] = layer.weight[::2]
            self.output.weight[0, ::2], self.output.weight[0, 1::2] = 0.3, -0.3

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        features = features[..., : self.direct.in_features].float()
        hidden = (self.features(features) + self.context(context)[..., None, :]).relu_()
        scores: Tensor = (self.output(hidden) + self.direct(features))[..., 0] + self.level(context)
        return scores


class Scorer(nn.Module):
    def __init__(self, shape: Shape, seed: int = 0) -> None:
        super().__init__()
        draws = torch.Generator().manual_seed(seed)
        self.known = _Head(len(HABITS) + len(SURROUNDINGS) + shape.extra, shape.known, draws)
        self.new = _Head(len(SURROUNDINGS) + shape.extra, shape.new, draws)

    def forward(self, examples: Examples) -> Tensor:
        """What to add to each candidate's `first_guess`."""
        context = examples.context
        return torch.cat([self.known(examples.known, context), self.new(examples.new, context)], -1)


def first_guess(examples: Examples) -> Tensor:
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
