"""Stacks units' inputs for speed, in such a way that no unit's result depends on the others in its batch.

Kernels round by a row's position and by the batch's size, and the coordinator can choose weights that blow
the smallest difference up to a whole clip. So only units of one shape share a batch, the number of rows
follows from that shape and the model, and a unit's row follows from its own key. Unused rows are discarded.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkg.task.stage import Inputs

# Tuned: larger batches leave more rows unused in a small silo, and smaller ones pay more for each call.
_BATCH_BYTES = 1 << 21
_MIN_ROWS, _MAX_ROWS = 16, 128


@dataclass(frozen=True, slots=True)
class Encoded:
    key: int
    """64 bits from the unit's id and the silo's secret for this job."""
    inputs: Inputs

    @property
    def batch_size(self) -> int:
        size = sum(array.nbytes for array in self.inputs.values())
        return min(max(_BATCH_BYTES >> size.bit_length(), _MIN_ROWS), _MAX_ROWS)

    @property
    def row(self) -> int:
        """From the key's high bits, because its low ones choose the group."""
        return (self.key >> 32) % self.batch_size


def stackable(inputs: Inputs) -> Inputs:
    """Raises unless these can become a batch's tensors."""
    for array in inputs.values():
        torch.from_numpy(np.empty(0, array.dtype))
    return inputs


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step. Nobody outside the silo knows a key or sees a draw, so it need not be a cipher."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def draws(keys: NDArray[np.uint64], first: int, count: int) -> NDArray[np.float32]:
    """[keys, count] uniform draws in [0, 1), from offset `first` of each key's counter-based stream."""
    counters = np.arange(count, dtype=np.uint64) + np.uint64(first)
    return ((_mix(keys[:, None] ^ _mix(counters)) >> np.uint64(40)) / 2**24).astype(np.float32)


@dataclass
class UnitBatch:
    keys: NDArray[np.uint64]
    tensors: dict[str, Tensor]
    used: NDArray[np.intp]
    """The rows that hold a unit. The others repeat one, so that they are valid inputs."""
    step: int = 0
    drawn: int = 0

    @classmethod
    def of(cls, rows: Sequence[Encoded | None]) -> Self:
        filler = next(filter(None, rows))
        units = [row or filler for row in rows]
        # Cloned into torch's aligned memory, because kernels also round by an address's alignment.
        tensors = {
            name: torch.from_numpy(np.stack([unit.inputs[name] for unit in units])).clone(
                memory_format=torch.contiguous_format
            )
            for name in filler.inputs
        }
        keys = np.array([unit.key for unit in units], np.uint64)
        return cls(keys, tensors, np.flatnonzero([row is not None for row in rows]))

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def unit_shape(self) -> Hashable:
        return tuple((name, tensor.shape[1:], tensor.dtype) for name, tensor in self.tensors.items())

    def uniform(self, count: int) -> Tensor:
        fresh = draws(self.keys, (self.step << 40) + self.drawn, count)
        self.drawn += count
        return torch.tensor(fresh, device=next(iter(self.tensors.values())).device)

    def at(self, step: int) -> Self:
        return replace(self, step=step, drawn=0)

    def to(self, device: torch.device) -> Self:
        """A copy, so that a loss which changes its inputs in place cannot change those that are kept."""
        tensors = {
            name: tensor.to(device, copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self.tensors.items()
        }
        return replace(self, tensors=tensors)

    def halves(self) -> list["UnitBatch"]:
        """Each unit keeps its row and its draws."""
        return [self._only(half) for half in np.array_split(self.used, 2)]

    def _only(self, used: NDArray[np.intp]) -> "UnitBatch":
        source = np.full(len(self), used[0])
        source[used] = used
        return self.take(source, used)

    def take(self, rows: NDArray[np.intp], used: NDArray[np.intp]) -> "UnitBatch":
        index = torch.from_numpy(rows)
        tensors = {name: tensor.index_select(0, index) for name, tensor in self.tensors.items()}
        return UnitBatch(self.keys[rows], tensors, used, self.step)


class _Queues:
    """Each shape has a queue for each row. A batch leaves when every row has a unit, or at the end."""

    def __init__(self) -> None:
        self._waiting: dict[object, dict[int, list[Encoded]]] = defaultdict(dict)

    def fill(self, units: Iterable[Encoded]) -> Iterator[UnitBatch]:
        for unit in units:
            queues = self._waiting[
                tuple((name, each.shape, each.dtype) for name, each in unit.inputs.items())
            ]
            queues.setdefault(unit.row, []).append(unit)
            if len(queues) == unit.batch_size:
                yield self._take(queues)

    def drain(self) -> Iterator[UnitBatch]:
        for queues in self._waiting.values():
            while queues:
                yield self._take(queues)

    @staticmethod
    def _take(queues: dict[int, list[Encoded]]) -> UnitBatch:
        rows: list[Encoded | None] = [None] * next(iter(queues.values()))[0].batch_size
        for row in list(queues):
            rows[row] = queues[row].pop()
            if not queues[row]:
                del queues[row]
        return UnitBatch.of(rows)


def batched(units: Iterable[Encoded]) -> Iterator[UnitBatch]:
    queues = _Queues()
    yield from queues.fill(units)
    yield from queues.drain()


def narrowed(batches: Iterable[UnitBatch], max_rows: Callable[[UnitBatch], int]) -> Iterator[UnitBatch]:
    """One step's batches, stacked again where they have too many rows. `max_rows` may read only shapes.

    A unit's new row is its old one modulo the new size. A full batch is simply cut up.
    """
    leftovers: dict[tuple[Hashable, int], list[tuple[UnitBatch, NDArray[np.intp]]]] = defaultdict(list)
    for batch in batches:
        if len(batch) <= (size := max_rows(batch)):
            yield batch
        elif len(batch.used) == len(batch) and not len(batch) % size:
            yield from (batch.take(rows, np.arange(size)) for rows in batch.used.reshape(-1, size))
        else:
            units = batch.take(batch.used, np.arange(len(batch.used)))
            leftovers[batch.unit_shape, size].append((units, batch.used % size))
    for (_, size), parts in leftovers.items():
        yield from _restacked(
            [units for units, _ in parts], np.concatenate([rows for _, rows in parts]), size
        )


def _restacked(parts: Sequence[UnitBatch], rows: NDArray[np.intp], size: int) -> Iterator[UnitBatch]:
    """Batch n holds the nth unit of each row."""
    tensors = {name: torch.cat([part[name] for part in parts]) for name in parts[0].tensors}
    units = UnitBatch(
        np.concatenate([part.keys for part in parts]), tensors, np.arange(len(rows)), parts[0].step
    )
    by_row, counts = np.argsort(rows, kind="stable"), np.bincount(rows, minlength=size)
    firsts = counts.cumsum() - counts
    for number in range(counts.max()):
        used = np.flatnonzero(counts > number)
        yield units.take(by_row[np.where(counts > number, firsts, firsts[used[0]]) + number], used)
