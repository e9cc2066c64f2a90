"""The network as a torch module, and its loss, for training."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from fedkg.tasks.sales.common import network
from fedkg.tasks.sales.common.calendar import Array

TRAINING_KEYS = ("past", "summary", "future", "baseline", "target", "mask")


class TCN(nn.Module):
    def __init__(self, shapes: Mapping[str, tuple[int, int]], seed: int) -> None:
        """Output layers start at zero, so an untrained network forecasts the baseline."""
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        for name, (inputs, outputs) in shapes.items():
            layer = nn.Linear(inputs, outputs)
            deviation = 0 if name in ("output", "shortcut") else inputs**-0.5
            layer.weight = nn.Parameter(deviation * torch.randn(outputs, inputs, generator=generator))
            layer.bias = nn.Parameter(torch.zeros(outputs))
            self.add_module(name, layer)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Array]) -> Self:
        layers = {name.removesuffix(".weight"): w.shape for name, w in weights.items() if w.ndim == 2}
        module = cls({name: (inputs, outputs) for name, (outputs, inputs) in layers.items()}, seed=0)
        module.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
        return module

    def forward(self, windows: Mapping[str, Tensor]) -> Tensor:
        factors: Tensor = network.forward(lambda name, inputs: getattr(self, name)(inputs), torch, windows)
        return factors


def huber_loss(forecast: Tensor, target: Tensor) -> Tensor:
    """Quadratic up to a tuned 5% of typical sales, and of slope 1 beyond, so it is 1-Lipschitz."""
    return nn.functional.smooth_l1_loss(forecast, target.expand_as(forecast), reduction="none", beta=0.05)
