"""The forecaster: a causal, dilated TCN over the past, and a light decoder for each period ahead.

It is written once for torch, which trains it, and numpy, which runs it, so a forecast never loads torch.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from fedkg.tasks.sales.common.calendar import Array

Layers: TypeAlias = Callable[[str, Any], Any]
"""(a linear layer's name, its input) -> its output."""

LARGEST_FACTOR = 4.0
HUBER = 0.05
"""Errors up to this part of a series' usual sales are squared; beyond it the loss has slope 1."""
MIXES = (0.0, 0.25, 0.5, 0.75)
"""Weights of the soft labels. A student has an output for each, so one run lets validation choose."""
LEARNT_FROM = ("past", "summary", "future", "baseline", "actual", "known")
OUTPUT_LAYERS = ("output", "shortcut")


@dataclass(frozen=True)
class Size:
    channels: int
    hidden: int
    outputs: int


def shapes(size: Size, windows: Mapping[str, Array]) -> dict[str, tuple[int, int]]:
    """Each layer's (inputs, outputs) for windows like these."""
    length, past = windows["past"].shape[-2:]
    future = windows["future"].shape[-1]
    return {
        "entry": (past, size.channels),
        **{f"level{i}": (2 * size.channels, size.channels) for i in range(int(math.log2(length)))},
        "context": (size.channels + windows["summary"].shape[-1], 2 * size.hidden),
        "future": (future, size.hidden),
        "output": (size.hidden, size.outputs),
        "shortcut": (future, size.outputs),
    }


def forward(layer: Layers, xp: ModuleType, windows: Mapping[str, Any]) -> Any:
    """[..., leads, outputs] factors on the baseline, within [1 / LARGEST_FACTOR, LARGEST_FACTOR]."""
    state = layer("entry", windows["past"])
    # Kernel 2, dilations 1, 2, 4, ... Only the last position's output is wanted, and it reads every second
    # position of each level, so each level joins neighbours and halves the length.
    for level in range(int(math.log2(state.shape[-2]))):
        pairs = state.reshape(*state.shape[:-2], state.shape[-2] // 2, 2 * state.shape[-1])
        state = (state[..., 0::2, :] + state[..., 1::2, :]) / 2 + xp.tanh(layer(f"level{level}", pairs)) / 2
    context = layer("context", xp.concat([state, windows["summary"][..., None, :]], axis=-1))
    width = context.shape[-1] // 2
    hidden = (layer("future", windows["future"]) + context[..., :width]).clip(min=0)
    hidden = hidden * (1 + xp.tanh(context[..., width:]))
    raw = layer("output", hidden) + layer("shortcut", windows["future"])
    bound = math.log(LARGEST_FACTOR)
    return xp.exp(bound * xp.tanh(raw / (8 * bound)))


def run(weights: Mapping[str, Array], windows: Mapping[str, Array]) -> Array:
    def layer(name: str, inputs: Array) -> Array:
        flat = inputs.reshape(-1, inputs.shape[-1]) @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
        return np.asarray(flat.reshape(*inputs.shape[:-1], flat.shape[-1]))

    return np.asarray(forward(layer, np, windows))


def huber(errors: Any) -> Any:
    """1-Lipschitz, and the absolute error less a constant once errors pass HUBER."""
    size = abs(errors)
    small = size.clip(max=HUBER)
    return small * small / (2 * HUBER) + size - small


def reach(factors: Any, baseline: Any) -> Any:
    """How far the interval reaches down and up. Noise grows with the root of sales."""
    return 0.15 * factors[..., -2:] ** 2 * baseline**0.5
