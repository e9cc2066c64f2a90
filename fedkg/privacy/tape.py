"""Records the kernels that a function runs on inputs of fixed shapes, and runs them again on other inputs.

`torch.func` takes milliseconds of Python for each batch, which would force large batches with many unused
rows. A tape takes microseconds for each kernel. What does not depend on the inputs is computed once, and each
chain of views becomes one `as_strided`. `torch.fx` does the like, but takes longer to trace than a step has.

Tensors are told apart by their storage, so views and writes in place need no rules of their own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
Geometry: TypeAlias = tuple[Sequence[int], Sequence[int], int]
"""Sizes, strides and offset."""

# Tuned: a call of oneDNN costs more than it saves on a smaller matrix.
_MIN_PACKED = 1 << 14
_READ_ONLY_SHAPES = {
    aten.ones_like.default,
    aten.zeros_like.default,
    aten.new_full.default,
    aten.new_zeros.default,
    aten.new_empty.default,
}
_CHANGE_STORAGE = aten.resize_, aten.resize_as_, aten.set_


class CannotReplayError(Exception):
    """The function does something that a fixed list of kernels would miss."""


class _Seen(NamedTuple):
    """A tensor as one kernel saw it."""

    storage: int
    geometry: Geometry
    dtype: torch.dtype
    constant: Tensor | None
    """The tensor, unless it depended on the inputs by then."""


class _Read(NamedTuple):
    storage: int
    view: Geometry | None


@dataclass(slots=True)
class _Call:
    kernel: Any
    arguments: list[Any]
    options: Mapping[str, Any]
    results: Sequence[_Seen | None]
    """None for whatever is not a new tensor."""
    freed: list[int] = field(default_factory=list)


def _each(kind: type[Any], values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif type(value) is list:
            yield from _each(kind, value)


def _several(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (list, tuple)) else (result,)


def _filled(values: Sequence[Any], memory: Mapping[int, Tensor]) -> list[Any]:
    filled = list(values)
    for at, value in enumerate(values):
        if type(value) is _Read:
            whole = memory[value.storage]
            filled[at] = whole.as_strided(*value.view) if value.view else whole
        elif type(value) is list:
            filled[at] = _filled(value, memory)
    return filled


def _depends_on_values(kernel: Any, args: Sequence[Any]) -> bool:
    """Whether values decide the shape of its result, or become Python's. Indexing does so only by a mask."""
    if kernel is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _each(Tensor, args[1]))
    return not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(kernel.tags)


class Recording(TorchDispatchMode):
    """Logs the kernels that run inside it. Every input must pass through `input`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs: list[_Seen] = []
        self.calls: list[_Call] = []
        self.written: set[int] = set()
        self._varying: set[int] = set()
        # These keep the storages' numbers from being used again, but not their memory.
        self._held: list[StorageWeakRef] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled, so the guard against that would only take time."""
        return False

    def input(self, tensor: Tensor) -> None:
        self.inputs.append(self.seen(tensor, varies=True))

    def seen(self, value: Any, *, varies: bool = False) -> Any:
        if isinstance(value, (list, tuple)):
            return [self.seen(each, varies=varies) for each in value]
        if not isinstance(value, Tensor):
            return value
        if value.layout != torch.strided or value.is_complex() or value.is_neg() or value._is_zerotensor():
            raise CannotReplayError
        self._held.append(storage := StorageWeakRef(value.untyped_storage()))
        if varies:
            self._varying.add(storage.cdata)
        geometry = value.shape, value.stride(), int(value.storage_offset())
        return _Seen(storage.cdata, geometry, value.dtype, None if storage.cdata in self._varying else value)

    def __torch_dispatch__(
        self, kernel: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if kernel.overloadpacket in _CHANGE_STORAGE or any(map(torch.is_tensor, options.values())):
            raise CannotReplayError
        if kernel.is_view or kernel is aten._unsafe_view.default or torch.Tag.inplace_view in kernel.tags:
            views = kernel(*args, **options)
            if any(each.untyped_storage() is not args[0].untyped_storage() for each in _several(views)):
                raise CannotReplayError
            return views
        arguments = self.seen(args)
        read = {each.storage: each.constant is None for each in _each(_Seen, arguments)}
        varies = any(read.values()) and kernel not in _READ_ONLY_SHAPES
        if varies and _depends_on_values(kernel, args):
            raise CannotReplayError
        for argument, declared in zip(arguments, kernel._schema.arguments, strict=False):
            if declared.alias_info and declared.alias_info.is_write:
                self.written.update(each.storage for each in _each(_Seen, [argument]))
        if varies and kernel is aten.mm.default:
            # Only its shape matters here.
            result = args[0].new_ones(len(args[0]), args[1].shape[1])
        else:
            result = kernel(*args, **options)
        results = self.seen(_several(result), varies=varies)
        new = [each if isinstance(each, _Seen) and each.storage not in read else None for each in results]
        self.calls.append(_Call(kernel, arguments, options, new))
        return result


class PackedMatrices:
    """Multiplies by constant matrices through oneDNN, which lays each out once for all batches.

    `torch.mm` lays the matrix out again at every call, and its MKL uses no AVX-512 on AMD's processors.
    """

    def __init__(self) -> None:
        self._packed: dict[object, tuple[Tensor, Tensor]] = {}

    def product_with(self, matrix: Tensor) -> Callable[[Tensor], Tensor] | None:
        suits = matrix.is_cpu and matrix.dtype == torch.float32 and matrix.numel() >= _MIN_PACKED
        backend: Any = torch.backends.mkldnn
        if not (suits and backend.is_available() and backend.enabled):
            return None
        if (key := (matrix.data_ptr(), matrix.shape, matrix.stride())) not in self._packed:
            # The matrix is kept so that no other gets its address.
            self._packed[key] = matrix, torch.ops.mkldnn._reorder_linear_weight(matrix.T, None)
        packed, linear = self._packed[key][1], torch.ops.mkldnn._linear_pointwise.default
        return lambda rows: linear(rows.contiguous(), packed, None, "none", [], "")


class Tape:
    def __init__(self, recording: Recording, outputs: Sequence[Tensor], matrices: PackedMatrices) -> None:
        self._inputs = [each.storage for each in recording.inputs]
        self._made = {each.storage: each for each in recording.inputs}
        self._calls: list[_Call] = []
        for call in recording.calls:
            results = list(filter(None, call.results))
            if any(each.storage in self._inputs for each in results):
                continue  # It made a stand-in for an input.
            read = () if call.kernel in _READ_ONLY_SHAPES else _each(_Seen, call.arguments)
            touched = [each.storage for each in (*read, *results)]
            if any(each in self._made or each in recording.written for each in touched):
                self._calls.append(self._compiled(call, matrices))
                self._made |= {each.storage: each._replace(constant=None) for each in results}
        if not recording.written <= self._made.keys():
            raise CannotReplayError
        self._outputs = self._reads(recording.seen(outputs))
        needed = {each.storage for each in _each(_Read, self._outputs)}
        for call in reversed(self._calls):
            used = {each.storage for each in (*_each(_Read, call.arguments), *filter(None, call.results))}
            call.freed = list(used - needed)
            needed |= used

    def _compiled(self, call: _Call, matrices: PackedMatrices) -> _Call:
        kernel, arguments = call.kernel, self._reads(call.arguments)
        by_constant = kernel is aten.mm.default and isinstance(arguments[1], Tensor)
        if by_constant and (product := matrices.product_with(arguments[1])):
            kernel, arguments = product, arguments[:1]
        return _Call(kernel, arguments, call.options, call.results)

    def _reads(self, value: Any) -> Any:
        if type(value) is list:
            return [self._reads(each) for each in value]
        if not isinstance(value, _Seen):
            return value
        if (whole := self._made.get(value.storage)) is None:
            if value.constant is None:
                raise CannotReplayError
            return value.constant.detach().as_strided(*value.geometry)
        if value.dtype != whole.dtype:
            raise CannotReplayError
        return _Read(value.storage, None if value.geometry == whole.geometry else value.geometry)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs must be laid out as the recorded ones were, and may be overwritten."""
        memory = dict(zip(self._inputs, inputs, strict=True))
        for call in self._calls:
            result = call.kernel(*_filled(call.arguments, memory), **call.options)
            for new, value in zip(call.results, _several(result), strict=True):
                if new:
                    memory[new.storage] = value
            for storage in call.freed:
                del memory[storage]
        return _filled(self._outputs, memory)
