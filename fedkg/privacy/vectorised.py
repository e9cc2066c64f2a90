"""Per-unit gradients by `torch.func.vmap`, which shows the loss one unit at a time.

Large weight matrices' gradients stay factored (`bookkeeping.py`), and the rest are written out. Each shape of
batch is planned and taped on made-up inputs, so that no unit decides how another is computed.
"""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap, functional_call, grad_and_value, vmap

from fedkg.errors import RefusedError
from fedkg.privacy.batching import UnitBatch
from fedkg.privacy.bookkeeping import (
    Call,
    Recorder,
    check_same_calls,
    factors_of,
    may_factor,
    names_in,
    values_kept,
    worth_factoring,
)
from fedkg.privacy.device import copy_to
from fedkg.privacy.factors import Gradients
from fedkg.privacy.faults import raise_unless_the_units_own
from fedkg.privacy.tape import PackedMatrices, Recording, Tape
from fedkg.task.stage import Gradient

# vmap loops over the units for an operation such as nn.LSTM's, which is slower but as exact.
warnings.filterwarnings("ignore", message="There is a performance drop because")

Tensors: TypeAlias = Mapping[str, Tensor]
Uniform: TypeAlias = Callable[[int], Tensor]
Result = TypeVar("Result")

# The most values of gradients and factors in one batch, which bounds memory.
_MAX_VALUES = 1 << 23
# Tuned. A batch is no wider than it takes to hide the cost of its calls and to read each matrix for enough
# rows, since wider ones leave more rows unused. Work is in multiplications.
_ENOUGH_WORK, _WORK_PER_VALUE, _ENOUGH_MATRIX_ROWS, _FEWEST_ROWS = 1 << 27, 128, 64, 16


def rows_that_fit(values_per_unit: int) -> int:
    return max(_MAX_VALUES // max(values_per_unit, 1), 1)


def check_shape(losses: Tensor, units: int) -> None:
    if losses.shape != (units,):
        raise RefusedError(
            f"the loss of a batch of {units} has the shape {list(losses.shape)}, not [{units}]; give one "
            'value for each, with reduction="none" and no trailing axis'
        )


@dataclass(frozen=True)
class OneUnit:
    """One unit of a batch, as a batch of its own. Under vmap, `row` stands for every row at once."""

    uniform_for_all: Uniform
    row: Tensor
    tensors: Tensors

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name][None]

    def __len__(self) -> int:
        return 1

    def uniform(self, count: int) -> Tensor:
        return self.uniform_for_all(count)[self.row[None]]


class _Loss(nn.Module):
    """`functional_call` swaps parameters only during `forward`, and a loss may use them anywhere."""

    def __init__(self, query: Gradient, device: torch.device) -> None:
        super().__init__()
        self.module, self._loss = copy_to(query.module, device), query.loss

    def forward(self, unit: OneUnit, recorder: Recorder) -> Tensor:
        with recorder:
            losses = self._loss(self.module, unit)
        check_shape(losses, 1)
        return losses[0]


class Vectorised:
    def __init__(self, query: Gradient, device: torch.device) -> None:
        self._loss, self._device = _Loss(query, device), device
        self._weights = {name: p.detach() for name, p in self._loss.named_parameters() if p.requires_grad}
        self._matrices = PackedMatrices()
        self._factored_calls: dict[Hashable, Sequence[Call]] = {}
        self._programs: dict[Hashable, Callable[[UnitBatch], list[Tensor]]] = {}

    def max_rows(self, batch: UnitBatch) -> int:
        calls = self._calls_for(batch)
        rows = rows_that_fit(values := values_kept(calls, self._weights))
        if calls:
            sizes = [(call.rows, self._weights[call.weight].numel()) for call in calls if not call.is_lookup]
            enough = max(_ENOUGH_WORK, _ENOUGH_MATRIX_ROWS * sum(size for _, size in sizes))
            work = sum(count * size for count, size in sizes) + _WORK_PER_VALUE * values
            rows = min(rows, max(enough // max(work, 1), _FEWEST_ROWS))
        # A power of two, as the batches that it divides are.
        return 1 << (rows.bit_length() - 1)

    def gradients(self, batch: UnitBatch) -> tuple[Gradients, Tensor]:
        calls, batch = self._calls_for(batch), batch.to(self._device)
        if (shape := (len(batch), batch.unit_shape)) not in self._programs:
            taped = self._on_made_up(partial(self._taped, calls), batch.tensors)
            self._programs[shape] = taped or (lambda each: self._compute(calls, each.tensors, each.uniform))
        losses, dense, *factored = self._programs[shape](batch)
        used = torch.tensor(batch.used, device=self._device)
        recorded = list(zip(calls, factored[: len(calls)], factored[len(calls) :], strict=True))
        factors = factors_of(recorded, self._weights, used if len(used) < len(batch) else None)
        return Gradients(dense.index_select(0, used), factors), losses.index_select(0, used)

    def _calls_for(self, batch: UnitBatch) -> Sequence[Call]:
        if (shape := batch.unit_shape) not in self._factored_calls:
            one = {name: tensor[:1] for name, tensor in batch.tensors.items()}
            traced = self._on_made_up(self._calls_on, one) if may_factor(self._weights) else None
            self._factored_calls[shape] = traced or ()
        return self._factored_calls[shape]

    def _on_made_up(self, function: Callable[[Tensors], Result], like: Tensors) -> Result | None:
        """A model that takes neither ones nor zeros has no factors and no tape, which is only slower."""
        for fill in torch.ones_like, torch.zeros_like:
            try:
                return function({name: fill(tensor, device=self._device) for name, tensor in like.items()})
            except Exception as error:
                raise_unless_the_units_own(error)
        return None

    def _draws(self, rows: int, count: int) -> Tensor:
        return torch.full((rows, count), 0.5, dtype=torch.float32, device=self._device)

    @torch.enable_grad()
    def _calls_on(self, one: Tensors) -> Sequence[Call]:
        weights = {name: weight.detach().requires_grad_() for name, weight in self._weights.items()}
        uniform, row = partial(self._draws, 1), torch.tensor(0, device=self._device)
        recorder = Recorder(uniform, weights)

        def loss(tensors: Tensors) -> Any:
            return functional_call(self._loss, weights, (OneUnit(uniform, row, tensors), recorder))

        total = vmap(loss, randomness="error")(one).sum()
        # A matrix that still gets a gradient is also used in some other way, which factors would miss.
        names, excluded = list(names_in(recorder.calls)), set()
        if names and total.requires_grad:
            others = torch.autograd.grad(total, [weights[name] for name in names], allow_unused=True)
            excluded = {name for name, other in zip(names, others, strict=True) if other is not None}
        return worth_factoring(recorder.calls, weights, excluded)

    def _taped(self, calls: Sequence[Call], tensors: Tensors) -> Callable[[UnitBatch], list[Tensor]]:
        recording, counts, rows = Recording(), [], len(next(iter(tensors.values())))
        for tensor in tensors.values():
            recording.input(tensor)

        def uniform(count: int) -> Tensor:
            counts.append(count)
            recording.input(debug_unwrap(draws := self._draws(rows, count)))
            return draws

        with recording:
            outputs = self._compute(calls, tensors, uniform)
        tape = Tape(recording, outputs, self._matrices)
        return lambda batch: tape([*batch.tensors.values(), *map(batch.uniform, counts)])

    def _compute(self, calls: Sequence[Call], tensors: Tensors, uniform: Uniform) -> list[Tensor]:
        """Losses, the gradients that are written out, each call's inputs, then its outputs' gradients."""
        names = names_in(calls)
        factored = {name: weight for name, weight in self._weights.items() if name in names}
        dense = {name: weight for name, weight in self._weights.items() if name not in factored}
        probes = [torch.zeros(call.output, dtype=call.dtype, device=self._device) for call in calls]

        def loss(dense: dict[str, Tensor], probes: list[Tensor], row: Tensor, tensors: Tensors) -> Any:
            unit = OneUnit(uniform, row, tensors)
            recorder = Recorder(unit.uniform, factored, list(zip(calls, probes, strict=True)))
            value = functional_call(self._loss, dense | factored, (unit, recorder))
            check_same_calls(len(recorder.calls) == len(calls))
            return value, recorder.inputs

        rows = torch.arange(len(next(iter(tensors.values()))), device=self._device)
        for_all = vmap(grad_and_value(loss, (0, 1), has_aux=True), (None, None, 0, 0), randomness="error")
        try:
            (gradients, outputs), (losses, inputs) = for_all(dense, probes, rows, tensors)
        except RuntimeError as error:
            _refuse_unless_vectorisable(error)
            raise
        flat = [each.reshape(len(rows), -1) for each in gradients.values()] or [
            losses.new_empty(len(rows), 0)
        ]
        return [losses, torch.cat(flat, dim=1), *inputs, *outputs]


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
