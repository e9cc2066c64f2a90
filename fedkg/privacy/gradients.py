"""One gradient per unit, by either of two methods.

`torch.func.vmap` is the default. It shows the loss one unit at a time, so no layer can reach another unit.
Opacus's hooks are quicker for large inputs, but hold only for a model that keeps the unit on axis 0.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.nn.modules.batchnorm import _BatchNorm

from fedkg.errors import RefusedError
from fedkg.privacy.batching import UnitBatch
from fedkg.privacy.device import copy_to
from fedkg.privacy.dropout import KeyedDropout
from fedkg.privacy.faults import OnFault, raise_unless_the_units_own
from fedkg.task.stage import Gradient

# Opacus reads only a layer's output gradient, which is what torch warns that the hook will get.
warnings.filterwarnings("ignore", message="Full backward hook is firing")
# vmap loops over the units for an operation such as nn.LSTM's, which is slower but as exact.
warnings.filterwarnings("ignore", message="There is a performance drop because")


def trainable(module: nn.Module, *, recurse: bool = True) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters(recurse) if parameter.requires_grad]


def unit_gradients(
    query: Gradient, batches: Iterable[UnitBatch], device: torch.device, on_fault: OnFault
) -> Iterator[tuple[Tensor, Tensor, NDArray[np.uint64]]]:
    """([units, size] gradients, losses, keys) by batch. A unit that cannot be computed is left out."""
    _check_normalisation(query.module)
    method = _Hooked if query.hooks else _Vectorised
    with ExitStack() as cleanup:
        model = method(query, device, cleanup)
        for whole in batches:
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
                    # The hooks may hold a part of the batch that failed.
                    cleanup.close()
                    model = method(query, device, cleanup)


def _check_normalisation(module: nn.Module) -> None:
    """Opacus's own check lets a BatchNorm without parameters through."""
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or not layer.track_running_stats):
            raise RefusedError(
                f"the layer {name} is a {type(layer).__name__}, which mixes the rows of a batch; use "
                "nn.LayerNorm or nn.GroupNorm, or call .eval() on it if it is pretrained"
            )


def _check_shape(losses: Tensor, units: int) -> None:
    if losses.shape != (units,):
        raise RefusedError(
            f"the loss of a batch of {units} has the shape {list(losses.shape)}, not [{units}]; give one "
            'value for each, with reduction="none" and no trailing axis'
        )


@dataclass(frozen=True)
class OneUnit:
    """One unit of a batch, as a batch of its own. Under vmap, `row` stands for every row at once."""

    whole: UnitBatch
    row: Tensor
    tensors: Mapping[str, Tensor]

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name][None]

    def __len__(self) -> int:
        return 1

    def uniform(self, count: int) -> Tensor:
        return self.whole.uniform(count)[self.row[None]]


class _Loss(nn.Module):
    """`functional_call` swaps parameters only during `forward`, and a loss may use them anywhere."""

    def __init__(self, query: Gradient, device: torch.device) -> None:
        super().__init__()
        self.module, self._loss = copy_to(query.module, device), query.loss

    def forward(self, unit: OneUnit) -> Tensor:
        with KeyedDropout(unit.uniform):
            losses = self._loss(self.module, unit)
        _check_shape(losses, 1)
        return losses[0]


class _Vectorised:
    """The loss is shown one unit, and `torch.func.vmap` runs it for a whole batch at once."""

    def __init__(self, query: Gradient, device: torch.device, cleanup: ExitStack) -> None:
        self._loss, self._device = _Loss(query, device), device
        self._weights = {name: p.detach() for name, p in self._loss.named_parameters() if p.requires_grad}

    def gradients(self, batch: UnitBatch) -> tuple[Tensor, Tensor]:
        batch = batch.to(self._device)

        def loss(weights: dict[str, Tensor], row: Tensor, tensors: dict[str, Tensor]) -> Any:
            return functional_call(self._loss, weights, (OneUnit(batch, row, tensors),))

        rows = torch.arange(len(batch), device=self._device)
        for_all = vmap(grad_and_value(loss), in_dims=(None, 0, 0), randomness="error")
        try:
            gradients, losses = for_all(self._weights, rows, batch.tensors)
        except RuntimeError as error:
            _refuse_unless_vectorisable(error)
            raise
        flat = torch.cat([each.reshape(len(batch), -1) for each in gradients.values()], dim=1)
        return flat[batch.used], losses[batch.used]


def _refuse_unless_vectorisable(error: RuntimeError) -> None:
    """vmap has no exception class. Its refusals follow from the code, and never from a unit's values."""
    cause = str(error).partition(". ")[0]
    if cause.startswith("vmap") and "random" in cause:
        raise RefusedError(
            "the loss draws from torch's generator, which all units share; use nn.Dropout, or "
            "batch.uniform(count) for any other draw"
        ) from error
    if cause.startswith(("vmap", "Batching rule")):
        raise RefusedError(
            f"the loss cannot be computed for each unit by torch.func.vmap ({cause}); use torch.where in "
            "place of if, .item() and boolean indexing, and change no buffer in place"
        ) from error


class _Hooked:
    """A copy of the query's module with Opacus's hooks."""

    def __init__(self, query: Gradient, device: torch.device, cleanup: ExitStack) -> None:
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

    def gradients(self, batch: UnitBatch) -> tuple[Tensor, Tensor]:
        losses = self._loss(self._module, batch.to(self._device))
        _check_shape(losses, len(batch))
        losses.sum().backward(inputs=self._triggers)
        gradients = torch.cat([_take_samples(p, len(batch)) for p in self._parameters], dim=1)
        return gradients[batch.used], losses.detach()[batch.used]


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
