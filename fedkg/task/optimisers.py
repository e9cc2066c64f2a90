"""Moves a module's weights in and out of a job's state, and takes optimiser steps on them there."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fedkg.task.stage import COORDINATOR_ONLY, State

Module = TypeVar("Module", bound=nn.Module)

STEP_SCALE = f"{COORDINATOR_ONLY}information.step_scale"


def step_scale(state: State) -> float:
    """This job's part in all that the current stage has been told: 1, unless it started from another job.

    An optimiser multiplies its rate by this, so that a small job cannot bury well-trained weights in noise.
    """
    return float(state.get(STEP_SCALE, 1.0))


def _trainable(module: nn.Module, name: str) -> dict[str, Tensor]:
    """By their names in the state. A tied weight appears once."""
    return {f"{name}.{key}": weight for key, weight in module.named_parameters() if weight.requires_grad}


def weights_of(module: nn.Module, name: str) -> dict[str, Tensor]:
    """Frozen parameters and buffers stay out of the state: every silo builds its own."""
    return {key: weight.detach().clone() for key, weight in _trainable(module, name).items()}


def with_weights(module: Module, state: Mapping[str, Tensor], name: str) -> Module:
    weights = {key.removeprefix(f"{name}."): state[key] for key in _trainable(module, name)}
    module.load_state_dict(weights, strict=False)
    return module


def adam_step(
    state: State,
    name: str,
    module: nn.Module,
    gradient: Tensor,
    *,
    rate: float,
    betas: tuple[float, float] = (0.9, 0.999),
) -> State:
    """Move the weights under `name` against a flat gradient. `module` only says which are trainable.

    The moments live in the state, so committing the state is all that crash recovery needs.
    """
    prefix = f"{COORDINATOR_ONLY}adam.{name}."
    trainable = _trainable(module, name)
    weights = torch.cat([state[key].flatten() for key in trainable])
    mean, square = (state.get(prefix + key, torch.zeros_like(gradient)).clone() for key in ("mean", "square"))
    count = state.get(prefix + "count", torch.tensor(0)).to(torch.float32, copy=True)
    adam(
        [weights],
        [gradient],
        [mean],
        [square],
        [],
        [count],
        lr=rate * step_scale(state),
        beta1=betas[0],
        beta2=betas[1],
        eps=1e-8,
        weight_decay=0,
        amsgrad=False,
        maximize=False,
    )
    pieces = weights.split([state[key].numel() for key in trainable])
    moved = {key: piece.view_as(state[key]) for key, piece in zip(trainable, pieces, strict=True)}
    return {**state, **moved, prefix + "count": count, prefix + "mean": mean, prefix + "square": square}
