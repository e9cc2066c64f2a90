"""One gradient per unit, by either of two methods.

`torch.func.vmap` is the default (`vectorised.py`).
Opacus's hooks are quicker for large inputs, but hold only for a model that keeps the unit on axis 0.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedkg.errors import RefusedError
from fedkg.privacy.batching import UnitBatch, narrowed
from fedkg.privacy.device import copy_to
from fedkg.privacy.factors import Computed, Gradients
from fedkg.privacy.faults import OnFault, raise_unless_the_units_own
from fedkg.privacy.vectorised import Vectorised, check_shape, rows_that_fit
from fedkg.task.stage import Gradient

# Opacus reads only a layer's output gradient, which is what torch warns that the hook will get.
warnings.filterwarnings("ignore", message="Full backward hook is firing")


def trainable(module: nn.Module, *, recurse: bool = True) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters(recurse) if parameter.requires_grad]


def unit_gradients(
    query: Gradient, batches: Iterable[UnitBatch], device: torch.device, on_fault: OnFault
) -> Iterator[Computed]:
    """By batch. A unit that cannot be computed is left out."""
    _check_normalisation(query.module)
    with ExitStack() as cleanup:
        model = _Hooked(query, device, cleanup) if query.hooks else Vectorised(query, device)
        for whole in narrowed(batches, model.max_rows):
            pending = [whole]
            while pending:
                batch = pending.pop()
                try:
                    yield *model.gradients(batch), batch.keys[batch.used]
                except Exception as error:
                    raise_unless_the_units_own(error)
                    if len(batch.used) > 1:
                        pending += batch.halves()
                    else:
                        on_fault(error)
                    if query.hooks:
                        # They may hold a part of the batch that failed.
                        cleanup.close()
                        model = _Hooked(query, device, cleanup)


def _check_normalisation(module: nn.Module) -> None:
    """Opacus's own check lets a BatchNorm without parameters through."""
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or not layer.track_running_stats):
            raise RefusedError(
                f"the layer {name} is a {type(layer).__name__}, which mixes the rows of a batch; use "
                "nn.LayerNorm or nn.GroupNorm, or call .eval() on it if it is pretrained"
            )


class _Hooked:
    """A copy of the query's module with Opacus's hooks."""

    def __init__(self, query: Gradient, device: torch.device, cleanup: ExitStack) -> None:
        # Opacus takes longer to import than torch, and most tasks and the coordinator never need it.
        from opacus import GradSampleModule

        if any(isinstance(m, _BatchNorm | nn.modules.dropout._DropoutNd) for m in query.module.modules()):
            raise RefusedError("with hooks=True a model may hold no BatchNorm or Dropout; leave hooks out")
        self._loss, self._device = query.loss, device
        self._module = copy_to(query.module, self._device).train()
        # The hooks form a cycle with the copy, which would keep its tensors until the next full collection.
        cleanup.callback(GradSampleModule(self._module, loss_reduction="sum").remove_hooks)
        self._parameters = trainable(self._module)
        # One parameter of each layer makes its hook fire. Asking for the rest would repeat Opacus's work.
        layers = filter(None, (trainable(layer, recurse=False) for layer in self._module.modules()))
        self._triggers = [min(parameters, key=torch.numel) for parameters in layers]

    def max_rows(self, batch: UnitBatch) -> int:
        return rows_that_fit(sum(map(torch.numel, self._parameters)))

    def gradients(self, batch: UnitBatch) -> tuple[Gradients, Tensor]:
        losses = self._loss(self._module, batch.to(self._device))
        check_shape(losses, len(batch))
        losses.sum().backward(inputs=self._triggers)
        gradients = torch.cat([_take_samples(p, len(batch)) for p in self._parameters], dim=1)
        return Gradients(gradients[batch.used]), losses.detach()[batch.used]


def _take_samples(parameter: nn.Parameter, units: int) -> Tensor:
    """Leaves nothing behind for the next batch."""
    opacus_notes = vars(parameter)
    samples, summed = opacus_notes["grad_sample"], parameter.grad
    opacus_notes["grad_sample"] = parameter.grad = None
    if opacus_notes["_forward_counter"]:
        raise RefusedError("the model ran a layer whose output does not reach the loss; leave hooks out")
    if samples is None:
        if summed is not None:
            raise RefusedError("the model uses a weight outside its layer, unseen by Opacus; leave hooks out")
        return parameter.new_zeros(units, parameter.numel())
    if not isinstance(samples, Tensor) or len(samples) != units:
        raise RefusedError("a layer of the model does not see the unit on axis 0; leave hooks out")
    return samples.reshape(units, -1)
