"""Knowledge distillation: trains the personal network on true sales and the teacher's soft labels."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.network import SOFT_LABEL_WEIGHTS, interval_widths, layer_shapes
from fedkg.tasks.sales.common.tcn import TCN, TRAINING_KEYS, huber_loss
from fedkg.tasks.sales.common.windows import Windows

KEYS = (*TRAINING_KEYS, "soft_label")
# All tuned. Regularisation is strong because series share their dates, so windows are far from independent.
_MAX_STEPS, _TARGETS_PER_STEP, _LEARNING_RATE = 240, 1344, 0.01
_WEIGHT_DECAY, _DROPOUT = 1.0, 0.2


def to_tensors(windows: Windows) -> dict[str, Tensor]:
    return {name: torch.from_numpy(windows[name]) for name in KEYS}


def train(
    windows: Windows, seed: int, *, step_factor: float = 1, initial: Mapping[str, Array] | None = None
) -> dict[str, Array]:
    """AdamW, with a linear warm-up and decay. `step_factor` scales the number of steps."""
    shapes = layer_shapes(windows, channels=8, hidden=32, outputs=len(SOFT_LABEL_WEIGHTS) + 2)
    module = TCN(shapes, seed) if initial is None else TCN.from_weights(initial)
    data = to_tensors(windows)
    if initial is None and len(windows["future"]):
        # An input that training never sees, such as a blank, must not move a forecast at random.
        module.get_parameter("future.weight").data *= (data["future"] != 0).flatten(0, 1).any(dim=0)
    count, leads, inputs = windows["future"].shape
    batch_size = min(max(_TARGETS_PER_STEP // leads, 16), 192)
    steps = int(step_factor * min(_MAX_STEPS, count // 2))
    optimiser = torch.optim.AdamW(module.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 10, 1 - step / steps)
        chosen = torch.randint(count, (batch_size,), generator=generator)
        batch = {name: values.index_select(0, chosen) for name, values in data.items()}
        batch["future"] *= torch.rand(batch_size, 1, inputs, generator=generator) > _DROPOUT
        optimiser.zero_grad()
        _loss(module(batch), batch).backward()
        optimiser.step()
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def _loss(factors: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Huber loss for each head's blend of labels. Pinball loss for the last two outputs, the quantiles."""
    baseline, target, soft, mask = (batch[k][..., None] for k in ("baseline", "target", "soft_label", "mask"))
    forecasts = factors[..., :-2] * baseline
    losses = huber_loss(forecasts, target).lerp(huber_loss(forecasts, soft), torch.tensor(SOFT_LABEL_WEIGHTS))
    errors = (target - forecasts[..., 1:2].detach()) * torch.tensor([-1.0, 1.0])
    excess = errors - interval_widths(factors, batch["baseline"])
    return (losses * mask).mean() + (torch.maximum(0.9 * excess, -0.1 * excess) * mask).mean()
