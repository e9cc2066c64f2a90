"""Where units' gradients are computed. Their sum comes back to the CPU, which adds noise and masks."""

import copy
import os
from functools import cache

import torch
from torch import Tensor, nn


@cache
def gradient_device() -> torch.device:
    """A GPU if there is one. Under torchrun, a machine's ranks take its GPUs in turn."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def copy_to(module: nn.Module, device: torch.device) -> nn.Module:
    """`Module.to` would leave plain tensor attributes behind. They are only read, so need no copy."""
    plain = (value for layer in module.modules() for value in vars(layer).values())
    moved = {id(value): value.to(device) for value in plain if isinstance(value, Tensor)}
    return copy.deepcopy(module, moved).to(device)
