"""The network: a causal, dilated TCN over the past, and a small gated decoder for each period ahead.

It is written once for torch, which trains it, and NumPy, which runs it, so a forecast never loads torch.
"""

import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from fedkg.tasks.sales.common.calendar import Array

MAX_FACTOR = 4.0
SOFT_LABEL_WEIGHTS = (0.0, 0.25, 0.5, 0.75)
"""A student has one output head for each, so that validation can choose among them after one training run."""


def layer_shapes(
    windows: Mapping[str, Array], *, channels: int, hidden: int, outputs: int
) -> dict[str, tuple[int, int]]:
    """Each linear layer's (inputs, outputs) for windows like these."""
    length, past = windows["past"].shape[-2:]
    future = windows["future"].shape[-1]
    return {
        "entry": (past, channels),
        **{f"level{i}": (2 * channels, channels) for i in range(int(math.log2(length)))},
        "context": (channels + windows["summary"].shape[-1], 2 * hidden),
        "future": (future, hidden),
        "output": (hidden, outputs),
        "shortcut": (future, outputs),
    }


def forward(layer: Callable[[str, Any], Any], xp: ModuleType, windows: Mapping[str, Any]) -> Any:
    """Factors on the baseline, within [1 / MAX_FACTOR, MAX_FACTOR]. [..., leads, outputs]

    `layer(name, inputs)` applies a linear layer, and `xp` is NumPy or torch.
    """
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
    bound = math.log(MAX_FACTOR)
    return xp.exp(bound * xp.tanh(raw / (8 * bound)))


def forward_numpy(weights: Mapping[str, Array], windows: Mapping[str, Array]) -> Array:
    def layer(name: str, inputs: Array) -> Array:
        flat = inputs.reshape(-1, inputs.shape[-1]) @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
        return np.asarray(flat.reshape(*inputs.shape[:-1], flat.shape[-1]))

    return np.asarray(forward(layer, np, windows))


def interval_widths(factors: Any, baseline: Any) -> Any:
    """The distances to the lower and upper bound. As for counts, noise grows with the root of the mean."""
    return 0.15 * factors[..., -2:] ** 2 * baseline[..., None] ** 0.5
