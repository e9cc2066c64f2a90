"""Where and how units' vectors are computed. Their sum comes back to the CPU, which adds noise and masks."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")


def available_gpu() -> torch.device | None:
    """A machine's ranks take its GPUs in turn."""
    if not torch.cuda.is_available():
        return None
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


@contextmanager
def reproducible_kernels() -> Iterator[None]:
    """One thread, because kernels round by how their work is divided; and no denormal numbers, because
    crafted weights could make them slow the processor down for one chosen unit.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def copy_to(module: nn.Module, device: torch.device) -> nn.Module:
    """`Module.to` would leave plain tensor attributes behind. They are only read, so need no copy."""
    plain = (value for layer in module.modules() for value in vars(layer).values())
    moved = {id(value): value.to(device) for value in plain if isinstance(value, Tensor)}
    return copy.deepcopy(module, moved).to(device)
