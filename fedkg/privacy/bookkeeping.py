"""Finds the weight matrices whose gradients are cheaper as `Factors`, and records those in one backward pass.

It works on calls of `linear` and `embedding`, not on layers, so it also reaches attention's projections
and tied weights. One factor is a call's input. The other is the gradient of a zero probe that is added
to its output. A bias that follows its matrix among the parameters is one more column of it, whose input is 1.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedkg.errors import RefusedError
from fedkg.privacy.dropout import KeyedDropout
from fedkg.privacy.factors import Factors

# Tuned: below this many weights, the extra calls cost more than writing the gradient out.
_MIN_WEIGHTS = 1 << 10
# Tuned: past this many rows, a bias's gradient is small beside the factors, and is written out.
_MAX_ROWS_WITH_BIAS = 4


@dataclass(frozen=True)
class Call:
    weight: str
    output: torch.Size
    dtype: torch.dtype
    is_lookup: bool
    padding_index: int | None = None
    bias: str | None = None

    @property
    def rows(self) -> int:
        return math.prod(self.output[:-1])


class Recorder(KeyedDropout):
    """Records the calls that use `weights`, which get no gradient from them. A trace gives no `probes`."""

    def __init__(
        self,
        uniform: Callable[[int], Tensor],
        weights: Mapping[str, Tensor],
        probes: Sequence[tuple[Call, Tensor]] | None = None,
    ) -> None:
        super().__init__(uniform)
        self._names = {id(weight): name for name, weight in weights.items()}
        self._following = dict(pairwise(weights))
        self._probes = None if probes is None else iter(probes)
        self.calls: list[Call] = []
        self.inputs: list[Tensor] = []

    def _replacement(self, func: Any) -> Any:
        if func is functional.linear:
            return self._linear
        return self._embedding if func is functional.embedding else super()._replacement(func)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if id(weight) not in self._names or weight.dim() != 2:
            return functional.linear(input, weight, bias)
        name, output = self._names[id(weight)], functional.linear(input, weight.detach())
        call, following = Call(name, output.shape, output.dtype, False), self._following.get(name)
        if bias is None:
            return output + self._probe(call, input, output)
        if following and self._names.get(id(bias)) == following and bias.shape == weight.shape[:1]:
            call, bias = replace(call, bias=following), bias.detach()
            input = functional.pad(input, (0, 1), value=1.0)
        # Bias and probe are alike for all units, so together they take one pass over the batch.
        return output + (self._probe(call, input, output) + bias.to(output.dtype))

    def _embedding(
        self, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
    ) -> Tensor:
        plain = options.get("max_norm") is None and not options.get("scale_grad_by_freq")
        if id(weight) not in self._names or not plain:
            return functional.embedding(input, weight, padding_idx, **options)
        padding = None if padding_idx is None else padding_idx % len(weight)
        output = functional.embedding(input, weight.detach())
        call = Call(self._names[id(weight)], output.shape, output.dtype, True, padding)
        return output + self._probe(call, input, output)

    def _probe(self, call: Call, input: Tensor, output: Tensor) -> Tensor:
        self.calls.append(call)
        self.inputs.append(input)
        if self._probes is None:
            return torch.zeros((), dtype=output.dtype, device=output.device)
        expected, probe = next(self._probes, (None, output))
        check_same_calls(call == expected)
        return probe


def check_same_calls(same: bool) -> None:
    if not same:
        raise RefusedError("the model calls other layers each time that it runs; keep nothing between calls")


def may_factor(weights: Mapping[str, Tensor]) -> bool:
    return any(weight.dim() == 2 and weight.numel() >= _MIN_WEIGHTS for weight in weights.values())


def worth_factoring(
    calls: Sequence[Call], weights: Mapping[str, Tensor], excluded: Collection[str]
) -> list[Call]:
    """The calls of each matrix whose factors and Gram matrices are smaller than its gradient."""
    takes_bias = {}
    for name, own in _by_weight(calls).items():
        rows = sum(call.rows for call in own)
        if (
            name not in excluded
            and rows
            and weights[name].numel() >= max(_MIN_WEIGHTS, _values(own, weights[name]))
        ):
            always = all(call.bias and call.bias not in excluded for call in own)
            takes_bias[name] = always and rows <= _MAX_ROWS_WITH_BIAS
    chosen = (call for call in calls if call.weight in takes_bias)
    return [call if takes_bias[call.weight] else replace(call, bias=None) for call in chosen]


def names_in(calls: Sequence[Call]) -> set[str]:
    """The parameters whose gradients come from these calls."""
    return {name for call in calls for name in (call.weight, call.bias) if name}


def values_kept(calls: Sequence[Call], weights: Mapping[str, Tensor]) -> int:
    """How many values one unit's gradient takes, with the matrices of these calls as factors."""
    factored = names_in(calls)
    written_out = sum(each.numel() for name, each in weights.items() if name not in factored)
    return written_out + sum(_values(own, weights[name]) for name, own in _by_weight(calls).items())


def _by_weight(calls: Sequence[Call]) -> dict[str, list[Call]]:
    grouped = defaultdict(list)
    for call in calls:
        grouped[call.weight].append(call)
    return grouped


def _values(calls: Sequence[Call], weight: Tensor) -> int:
    rows, (height, width) = sum(call.rows for call in calls), weight.shape
    return rows * (width + (1 if all(call.is_lookup for call in calls) else rows + height))


def factors_of(
    recorded: Sequence[tuple[Call, Tensor, Tensor]], weights: Mapping[str, Tensor], used: Tensor | None
) -> list[Factors]:
    """From each call's inputs and output gradients, with the unit on axis 0. In the order of `weights`."""
    factors, start = [], 0
    for name, weight in weights.items():
        if own := [each for each in recorded if each[0].weight == name]:
            has_bias = own[0][0].bias is not None
            shape = len(weight), weight.shape[1] + has_bias
            one_hot = not all(call.is_lookup for call, _, _ in own)
            lefts, rights = zip(*(_pair(*each, *shape, one_hot) for each in own), strict=True)
            left, right = (each[0] if len(own) == 1 else torch.cat(each, 1) for each in (lefts, rights))
            factors.append(Factors.of(start, shape, left, right, used, has_bias=has_bias))
        start += weight.numel()
    return factors


def _pair(
    call: Call, inputs: Tensor, gradients: Tensor, height: int, width: int, one_hot: bool
) -> tuple[Tensor, Tensor]:
    """Indices become `one_hot` rows where a table is tied to a linear layer."""
    shape = len(inputs), call.rows
    if not call.is_lookup:
        return gradients.reshape(*shape, height), inputs.reshape(*shape, width)
    indices, gradients = inputs.reshape(shape).long(), gradients.reshape(*shape, width)
    if call.padding_index is not None:
        gradients = gradients.masked_fill((indices == call.padding_index)[:, :, None], 0)
    return functional.one_hot(indices, height).to(gradients.dtype) if one_hot else indices, gradients
