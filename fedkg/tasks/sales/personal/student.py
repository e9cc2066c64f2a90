"""Trains the personal network on true sales and the teacher's soft labels."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedkg.tasks.sales.common import network
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.tcn import TCN
from fedkg.tasks.sales.common.windows import Windows

SIZE = network.Size(channels=8, hidden=32, outputs=len(network.MIXES) + 2)
"""A forecast for each mix, then the interval's reach down and up."""
_STEPS = 240
_PERIODS_PER_STEP = 1344
_RATE = 0.01
# A silo's series share their dates, so it has far fewer independent examples than windows.
_DECAY = 1.0
_DROPOUT = 0.2


def tensors(seen: Windows) -> dict[str, Tensor]:
    return {name: torch.from_numpy(seen[name]) for name in (*network.LEARNT_FROM, "soft")}


def train(
    seen: Windows, seed: int, *, effort: float = 1, start: Mapping[str, Array] | None = None
) -> dict[str, Array]:
    """`effort` is a factor on the number of steps."""
    module = TCN(network.shapes(SIZE, seen), seed) if start is None else TCN.holding(start)
    data = tensors(seen)
    count, leads, inputs = seen["future"].shape
    batch_size = min(max(_PERIODS_PER_STEP // leads, 16), 192)
    steps = int(effort * min(_STEPS, count // 2))
    optimiser = torch.optim.AdamW(module.parameters(), weight_decay=_DECAY, fused=True)
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = _RATE * min((step + 1) / 10, 1 - step / steps)
        chosen = torch.randint(count, (batch_size,), generator=generator)
        batch = {name: values.index_select(0, chosen) for name, values in data.items()}
        batch["future"] *= torch.rand(batch_size, 1, inputs, generator=generator) > _DROPOUT
        optimiser.zero_grad()
        _loss(module(batch), batch).backward()
        optimiser.step()
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def _loss(factors: Tensor, batch: dict[str, Tensor]) -> Tensor:
    baseline, actual, soft, known = (
        batch[name][..., None] for name in ("baseline", "actual", "soft", "known")
    )
    forecasts = factors[..., :-2] * baseline
    losses = torch.lerp(
        network.huber(forecasts - actual), network.huber(forecasts - soft), torch.tensor(network.MIXES)
    )
    miss = (actual - forecasts[..., 1:2].detach()) * torch.tensor([-1.0, 1.0]) - network.reach(
        factors, baseline
    )
    pinball = torch.maximum(0.9 * miss, -0.1 * miss)
    return (losses * known).mean() + (pinball * known).mean()
