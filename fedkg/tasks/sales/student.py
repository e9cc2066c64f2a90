"""Trains the personal network on true sales and the teacher's soft labels."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedkg.tasks.sales import network
from fedkg.tasks.sales.periods import P, Array
from fedkg.tasks.sales.tcn import TCN
from fedkg.tasks.sales.windows import Windows

_PERIODS_PER_STEP = 1344


def tensors(seen: Windows) -> dict[str, Tensor]:
    return {name: torch.from_numpy(seen[name]) for name in (*network.LEARNT_FROM, "soft")}


def train(
    seen: Windows, seed: int, *, effort: float = 1, start: Mapping[str, Array] | None = None
) -> dict[str, Array]:
    """`seen` also holds `soft` labels. The last two outputs learn the interval's reach down and up."""
    module = TCN(network.shapes(network.Size(8, P.get("hid", 32), len(network.MIXES) + 2), seen), seed)
    module = module if start is None else TCN.holding(start)
    data = tensors(seen)
    count, leads = seen["known"].shape
    batch_size = min(max(_PERIODS_PER_STEP // leads, 16), 192)
    steps = int(effort * min(P["steps"], count // 2))
    optimiser = torch.optim.AdamW(module.parameters(), weight_decay=P["wd"], fused=True)
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = P["lr"] * min((step + 1) / 10, 1 - step / steps)
        chosen = torch.randint(count, (batch_size,), generator=generator)
        batch = {name: values.index_select(0, chosen) for name, values in data.items()}
        if P["drop"]:
            keep = torch.rand(batch_size, 1, batch["future"].shape[-1], generator=generator) > P["drop"]
            batch["future"] = batch["future"] * keep
        optimiser.zero_grad()
        _loss(module(batch), batch).backward()
        optimiser.step()
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def _loss(factors: Tensor, batch: dict[str, Tensor]) -> Tensor:
    baseline, actual, soft, known = (
        batch[name][..., None] for name in ("baseline", "actual", "soft", "known")
    )
    mixes = torch.tensor(network.MIXES)
    forecasts = factors[..., :-2] * baseline
    losses = network.huber(forecasts - actual) * (1 - mixes) + network.huber(forecasts - soft) * mixes
    miss = (actual - forecasts[..., :1].detach()) * torch.tensor([-1.0, 1.0]) - network.reach(
        factors, baseline
    )
    pinball = torch.maximum(0.9 * miss, -0.1 * miss)
    return (losses * known).mean() + (pinball * known).mean()
