"""Stacks units' inputs for speed, in such a way that no unit can notice its batch-mates.

The coordinator chooses the weights, and can make a model blow the smallest difference up to a whole clip.
So only units of one shape share a batch, and none is padded to another's length. And a batch is filled up
with repeats to a multiple of 16, because kernels round otherwise in a small batch or an odd tail.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkg.task.stage import Inputs

_MULTIPLE = 16
_MAX_UNITS = 1024
_MAX_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class Encoded:
    key: int
    """64 bits that come from the unit's id and the job's seed."""
    inputs: Inputs

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step. These draws pick units and targets, and need not be secret."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def draws(keys: NDArray[np.uint64], first: int, count: int) -> NDArray[np.float32]:
    """[keys, count]: from each key's own stream of draws from [0, 1), those from `first` on."""
    counters = np.arange(count, dtype=np.uint64) + np.uint64(first)
    return ((_mix(keys[:, None] ^ _mix(counters)) >> np.uint64(40)) / 2**24).astype(np.float32)


@dataclass
class UnitBatch:
    keys: NDArray[np.uint64]
    tensors: dict[str, Tensor]
    units: int
    """The rows after so many are repeats."""
    step: int = 0
    drawn: int = 0

    @classmethod
    def of(cls, units: Sequence[Encoded]) -> Self:
        rows = [*units, *[units[-1]] * (-len(units) % _MULTIPLE)]
        stacked = {name: np.stack([row.inputs[name] for row in rows]) for name in rows[0].inputs}
        keys = np.array([row.key for row in rows], np.uint64)
        return cls(keys, {name: torch.from_numpy(array) for name, array in stacked.items()}, len(units))

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def uniform(self, count: int) -> Tensor:
        fresh = draws(self.keys, (self.step << 40) + self.drawn, count)
        self.drawn += count
        return torch.from_numpy(fresh).to(next(iter(self.tensors.values())).device)

    def at(self, step: int) -> Self:
        return replace(self, step=step, drawn=0)

    def to(self, device: torch.device) -> Self:
        return replace(self, tensors={name: tensor.to(device) for name, tensor in self.tensors.items()})

    def halves(self) -> list["UnitBatch"]:
        """With the same draws."""
        units = [
            Encoded(key, {name: tensor[row].numpy() for name, tensor in self.tensors.items()})
            for row, key in enumerate(self.keys[: self.units].tolist())
        ]
        middle = self.units // 2
        return [UnitBatch.of(half).at(self.step) for half in (units[:middle], units[middle:])]


def batched(units: Iterable[Encoded]) -> Iterator[UnitBatch]:
    waiting: dict[object, list[Encoded]] = defaultdict(list)
    for unit in units:
        form = tuple((name, array.shape, array.dtype) for name, array in unit.inputs.items())
        waiting[form].append(unit)
        count = len(waiting[form])
        if count % _MULTIPLE == 0 and (count == _MAX_UNITS or count * unit.nbytes > _MAX_BYTES):
            yield UnitBatch.of(waiting.pop(form))
    while waiting:
        yield UnitBatch.of(waiting.popitem()[1])
