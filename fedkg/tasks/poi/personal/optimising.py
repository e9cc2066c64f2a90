"""The personal track's training loop."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# Tuned.
MAX_STEPS_PER_EPOCH = 600
RATE = 0.05


def minimise(
    loss: Callable[[Tensor, Tensor], Tensor],
    start: Tensor,
    examples: int,
    *,
    epochs: int,
    rates: tuple[float, float],
    decay: float,
    rng: torch.Generator,
) -> tuple[Tensor, float]:
    """AdamW on `loss(weights, rows)`. Returns the weights and the last epoch's loss.

    The rate falls linearly over `rates` x `RATE`. An epoch at the full rate removes `decay` of each weight.
    """
    size = min(max(examples // 16, 32), 256)
    per_epoch = min(math.ceil(examples / size), MAX_STEPS_PER_EPOCH)
    batches = [
        rows
        for _ in range(epochs)
        for rows in torch.randperm(examples, generator=rng).split(size)[:per_epoch]
    ]
    rate = RATE * math.sqrt(size / 256)
    weights = start.clone().requires_grad_()
    optimiser = torch.optim.AdamW([weights], weight_decay=decay / per_epoch / rate, fused=True)
    losses = []
    for rows, part in zip(batches, torch.linspace(*rates, len(batches) + 1).tolist(), strict=False):
        mean = loss(weights, rows)
        (weights.grad,) = torch.autograd.grad(mean * len(rows) / size, weights)
        optimiser.param_groups[0]["lr"] = rate * part
        optimiser.step()
        losses.append(mean.item())
    return weights.detach(), sum(losses[-per_epoch:]) / per_epoch
