"""One gradient per unit, from Opacus."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedkg.errors import RefusedError
from fedkg.privacy.batching import UnitBatch
from fedkg.privacy.device import copy_to
from fedkg.privacy.faults import OnFault, raise_unless_the_units_own
from fedkg.task.stage import Gradient

# Opacus reads only a layer's output gradient, which is what torch warns that the hook will get.
warnings.filterwarnings("ignore", message="Full backward hook is firing")


def trainable(module: nn.Module, *, recurse: bool = True) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters(recurse) if parameter.requires_grad]


def unit_gradients(
    query: Gradient, batches: Iterable[UnitBatch], device: torch.device, on_fault: OnFault
) -> Iterator[tuple[Tensor, Tensor, NDArray[np.uint64]]]:
    """([units, size] gradients, losses, keys) by batch. A unit that cannot be computed is left out."""
    with ExitStack() as cleanup:
        hooked = _Hooked(query, device, cleanup)
        for whole in batches:
            pending = [whole]
            while pending:
                batch = pending.pop()
                try:
                    yield *hooked.gradients(batch), batch.keys[batch.used]
                except Exception as error:
                    raise_unless_the_units_own(error)
                    if len(batch.used) > 1:
                        pending += batch.halves()
                    else:
                        on_fault(error)
                    # The hooks may hold a part of the batch that failed.
                    cleanup.close()
                    hooked = _Hooked(query, device, cleanup)


class _Hooked:
    """A copy of the query's module with Opacus's hooks."""

    def __init__(self, query: Gradient, device: torch.device, cleanup: ExitStack) -> None:
        # Opacus's own check lets a BatchNorm without parameters through.
        if any(isinstance(m, _BatchNorm | nn.modules.dropout._DropoutNd) for m in query.module.modules()):
            raise RefusedError("a released model may hold no BatchNorm or Dropout: both tie units together")
        self._loss, self._device = query.loss, device
        self._module = copy_to(query.module, self._device).train()
        # The hooks form a cycle with the copy, which would keep its tensors until the next full collection.
        cleanup.callback(GradSampleModule(self._module, loss_reduction="sum").remove_hooks)
        self._parameters = trainable(self._module)
        # One parameter of each layer makes its hook fire. Asking for the rest would repeat Opacus's work.
        layers = filter(None, (trainable(layer, recurse=False) for layer in self._module.modules()))
        self._triggers = [min(parameters, key=torch.numel) for parameters in layers]

    def gradients(self, batch: UnitBatch) -> tuple[Tensor, Tensor]:
        losses = self._loss(self._module, batch.to(self._device))
        if losses.shape != (len(batch),):
            raise RefusedError(f"a loss must have one value per unit, not the shape {list(losses.shape)}")
        losses.sum().backward(inputs=self._triggers)
        gradients = torch.cat([_take_samples(p, len(batch)) for p in self._parameters], dim=1)
        return gradients[batch.used], losses.detach()[batch.used]


def _take_samples(parameter: nn.Parameter, units: int) -> Tensor:
    """Leaves nothing behind for the next batch."""
    opacus_notes = vars(parameter)
    samples, summed = opacus_notes["grad_sample"], parameter.grad
    opacus_notes["grad_sample"] = parameter.grad = None
    if opacus_notes["_forward_counter"]:
        raise RefusedError("a released model ran a layer whose output does not reach the loss")
    if samples is None:
        if summed is not None:
            raise RefusedError("a released model uses a parameter outside its layer, unseen by Opacus")
        return parameter.new_zeros(units, parameter.numel())
    if not isinstance(samples, Tensor) or len(samples) != units:
        raise RefusedError("every layer of a released model must see the unit on axis 0")
    return samples.reshape(units, -1)
