"""Stacks units' inputs for speed, in such a way that no unit can notice its batch-mates."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkg.track import Inputs

_MOST_UNITS = 512
_MOST_BYTES = 96 << 20
# Units are sorted by size within a window, so that little of a batch is padding.
_WINDOW_BYTES = 512 << 20
_WINDOW_UNITS = 50_000


@dataclass(frozen=True, slots=True)
class Encoded:
    key: int
    """64 bits that come from the unit's id and the job's seed."""
    inputs: Inputs

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step. These draws pick targets and need not be secret."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@dataclass
class PaddedBatch:
    keys: NDArray[np.uint64]
    tensors: dict[str, Tensor]
    shapes: dict[str, list[tuple[int, ...]]]
    step: int = 0
    drawn: int = 0

    @classmethod
    def of(cls, units: Sequence[Encoded]) -> Self:
        columns = {name: [np.asarray(unit.inputs[name]) for unit in units] for name in units[0].inputs}
        return cls(
            np.array([unit.key for unit in units], np.uint64),
            {name: torch.from_numpy(_stack(arrays)) for name, arrays in columns.items()},
            {name: [array.shape for array in arrays] for name, arrays in columns.items()},
        )

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def uniform(self, count: int) -> Tensor:
        counters = np.arange(self.drawn, self.drawn + count, dtype=np.uint64) + np.uint64(self.step << 40)
        self.drawn += count
        bits = _mix(self.keys[:, None] ^ _mix(counters)) >> np.uint64(40)
        return torch.from_numpy(bits.astype(np.float32)) / 2**24

    def at(self, step: int) -> Self:
        return replace(self, step=step, drawn=0)

    def singles(self) -> Iterator["PaddedBatch"]:
        """Each unit alone and without padding, with the same draws."""
        for row, key in enumerate(self.keys):
            inputs = {n: t[row].numpy()[_corner(self.shapes[n][row])] for n, t in self.tensors.items()}
            yield PaddedBatch.of([Encoded(int(key), inputs)]).at(self.step)


def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(length) for length in shape)


def _stack(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    shape = [max(lengths) for lengths in zip(*(array.shape for array in arrays), strict=True)]
    stacked = np.zeros([len(arrays), *shape], arrays[0].dtype)
    for row, array in enumerate(arrays):
        stacked[row, ...][_corner(array.shape)] = array
    return stacked


def batched(units: Iterable[Encoded]) -> Iterator[PaddedBatch]:
    window: list[Encoded] = []
    held = 0
    for unit in units:
        window.append(unit)
        held += unit.nbytes
        if held > _WINDOW_BYTES or len(window) == _WINDOW_UNITS:
            yield from _by_size(window)
            held = 0
    yield from _by_size(window)


def _by_size(window: list[Encoded]) -> Iterator[PaddedBatch]:
    """Empties `window`, largest units first."""
    window.sort(key=lambda unit: (unit.nbytes, unit.key))
    while window:
        batch = [window.pop()]
        largest = batch[0].nbytes
        while window and len(batch) < _MOST_UNITS and len(batch) * largest < _MOST_BYTES:
            if len(batch) >= 32 and window[-1].nbytes < largest / 2:
                break
            batch.append(window.pop())
        yield PaddedBatch.of(batch)
