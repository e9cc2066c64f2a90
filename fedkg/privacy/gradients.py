"""One gradient per unit, by either of two methods.

`torch.func.vmap` is the default. It shows the loss one unit at a time, so no layer can reach another unit.
Large weight matrices' gradients stay factored there (`bookkeeping.py`), and the rest are written out.
Opacus's hooks are quicker for large inputs, but hold only for a model that keeps the unit on axis 0.
"""

import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.nn.modules.batchnorm import _BatchNorm

from fedkg.errors import RefusedError
from fedkg.privacy.batching import UnitBatch, narrowed, shape_of
from fedkg.privacy.bookkeeping import (
    Call,
    Recorder,
    check_same_calls,
    factors_of,
    may_factor,
    values_kept,
    worth_factoring,
)
from fedkg.privacy.device import copy_to
from fedkg.privacy.factors import Gradients
from fedkg.privacy.faults import OnFault, raise_unless_the_units_own
from fedkg.task.stage import Gradient

# Opacus reads only a layer's output gradient, which is what torch warns that the hook will get.
warnings.filterwarnings("ignore", message="Full backward hook is firing")
# vmap loops over the units for an operation such as nn.LSTM's, which is slower but as exact.
warnings.filterwarnings("ignore", message="There is a performance drop because")

# The most values of gradients and factors in one batch, which bounds memory.
_MAX_VALUES = 1 << 23
# Tuned. A batch is no wider than it takes to hide the cost of a call (in multiplications) and to read each
# matrix for enough rows, since wider ones leave more rows unused.
_ENOUGH_WORK, _ENOUGH_MATRIX_ROWS, _FEWEST_ROWS = 1 << 27, 128, 8


def trainable(module: nn.Module, *, recurse: bool = True) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters(recurse) if parameter.requires_grad]


def unit_gradients(
    query: Gradient, batches: Iterable[UnitBatch], device: torch.device, on_fault: OnFault
) -> Iterator[tuple[Gradients, Tensor, NDArray[np.uint64]]]:
    """(gradients, losses, keys) by batch. A unit that cannot be computed is left out."""
    _check_normalisation(query.module)
    method = _Hooked if query.hooks else _Vectorised
    with ExitStack() as cleanup:
        model = method(query, device, cleanup)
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

    def forward(self, unit: OneUnit, recorder: Recorder) -> Tensor:
        with recorder:
            losses = self._loss(self.module, unit)
        _check_shape(losses, 1)
        return losses[0]


def _rows_that_fit(values_per_unit: int) -> int:
    return max(_MAX_VALUES // max(values_per_unit, 1), 1)


class _Vectorised:
    """The loss is shown one unit, and `torch.func.vmap` runs it for a whole batch at once."""

    def __init__(self, query: Gradient, device: torch.device, cleanup: ExitStack) -> None:
        self._loss, self._device = _Loss(query, device), device
        self._weights = {name: p.detach() for name, p in self._loss.named_parameters() if p.requires_grad}
        self._factored_calls: dict[Hashable, Sequence[Call]] = {}

    def max_rows(self, batch: UnitBatch) -> int:
        calls = self._calls_for(batch)
        rows = _rows_that_fit(values_kept(calls, self._weights))
        if sizes := [(call.rows, self._weights[call.weight].numel()) for call in calls if not call.is_lookup]:
            enough = max(_ENOUGH_WORK, _ENOUGH_MATRIX_ROWS * sum(size for _, size in sizes))
            rows = min(rows, max(enough // sum(count * size for count, size in sizes), _FEWEST_ROWS))
        return rows

    def _calls_for(self, batch: UnitBatch) -> Sequence[Call]:
        """Found on made-up inputs of the units' shape, so that no unit decides how another is computed."""
        one = {name: tensor[:1] for name, tensor in batch.tensors.items()}
        if (shape := shape_of(one)) not in self._factored_calls:
            self._factored_calls[shape] = self._trace(one) if may_factor(self._weights) else ()
        return self._factored_calls[shape]

    def _trace(self, like: Mapping[str, Tensor]) -> Sequence[Call]:
        """A model that takes neither ones nor zeros has all of its gradients written out."""
        for fill in torch.ones_like, torch.zeros_like:
            tensors = {name: fill(tensor, device=self._device) for name, tensor in like.items()}
            try:
                return self._calls_on(UnitBatch(np.zeros(1, np.uint64), tensors, np.zeros(1, np.intp)))
            except Exception as error:
                raise_unless_the_units_own(error)
        return ()

    @torch.enable_grad()
    def _calls_on(self, batch: UnitBatch) -> Sequence[Call]:
        weights = {name: weight.detach().requires_grad_() for name, weight in self._weights.items()}
        recorder, row = Recorder(batch.uniform, weights), torch.tensor(0, device=self._device)

        def loss(tensors: dict[str, Tensor]) -> Any:
            return functional_call(self._loss, weights, (OneUnit(batch, row, tensors), recorder))

        total = vmap(loss, randomness="error")(batch.tensors).sum()
        # A matrix that still gets a gradient is also used in some other way, which factors would miss.
        names, excluded = list({call.weight for call in recorder.calls}), set()
        if names and total.requires_grad:
            others = torch.autograd.grad(total, [weights[name] for name in names], allow_unused=True)
            excluded = {name for name, other in zip(names, others, strict=True) if other is not None}
        return worth_factoring(recorder.calls, weights, excluded)

    def gradients(self, batch: UnitBatch) -> tuple[Gradients, Tensor]:
        calls, batch = self._calls_for(batch), batch.to(self._device)
        factored = {call.weight: self._weights[call.weight] for call in calls}
        dense = {name: weight for name, weight in self._weights.items() if name not in factored}
        probes = [torch.zeros(call.output, dtype=call.dtype, device=self._device) for call in calls]

        def loss(
            dense: dict[str, Tensor], probes: list[Tensor], row: Tensor, tensors: dict[str, Tensor]
        ) -> Any:
            unit = OneUnit(batch, row, tensors)
            recorder = Recorder(unit.uniform, factored, list(zip(calls, probes, strict=True)))
            value = functional_call(self._loss, dense | factored, (unit, recorder))
            check_same_calls(len(recorder.calls) == len(calls))
            return value, recorder.inputs

        rows, used = (
            torch.arange(len(batch), device=self._device),
            torch.tensor(batch.used, device=self._device),
        )
        for_all = vmap(grad_and_value(loss, (0, 1), has_aux=True), (None, None, 0, 0), randomness="error")
        try:
            (gradients, outputs), (losses, inputs) = for_all(dense, probes, rows, batch.tensors)
        except RuntimeError as error:
            _refuse_unless_vectorisable(error)
            raise
        flat = [each.reshape(len(batch), -1) for each in gradients.values()] or [
            losses.new_empty(len(batch), 0)
        ]
        factors = factors_of(list(zip(calls, inputs, outputs, strict=True)), self._weights, used)
        return Gradients(torch.cat(flat, dim=1)[used], factors), losses[used]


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
        return _rows_that_fit(sum(map(torch.numel, self._parameters)))

    def gradients(self, batch: UnitBatch) -> tuple[Gradients, Tensor]:
        losses = self._loss(self._module, batch.to(self._device))
        _check_shape(losses, len(batch))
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
