"""A silo's units for one job: sampled, partitioned into groups, encoded one at a time, and summed.

A unit's vector is a pure function of its own rows, its secret key, the job and the state:

- A stage is prepared once, before any unit is read, and what it prepared cannot be changed.
- Inputs that are cached and inputs that are encoded again both come from that one preparation.
- A unit's group, whether it is sampled, its random draws and its row in a batch come from its key alone.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from fedkg.errors import RefusedError
from fedkg.privacy import faults
from fedkg.privacy.batching import Encoded, UnitBatch, batched, draws, stackable
from fedkg.privacy.clipping import ClippedSum, sparse_vector
from fedkg.privacy.device import CPU, reproducible_kernels
from fedkg.privacy.factors import gathered
from fedkg.privacy.gradients import unit_gradients
from fedkg.privacy.immutable import frozen
from fedkg.privacy.sparse_gradients import sparse_gradients
from fedkg.task.context import Context
from fedkg.task.stage import Inputs, Query, SparseGradient, Stage, State, Statistic, Step
from fedkg.task.units import Unit, Units
from fedkg_crypto.hashing import keyed_hash

CACHE_BYTES = 3 << 30
# Sampling uses this offset in each unit's random stream, beyond any that a step uses.
_SAMPLING_DRAWS = 1 << 63


class Summing(Protocol):
    """A population, or several that share out one silo's units."""

    def prepare(self, step: Step, state: State) -> None: ...

    def clipped_sum(self, step: Step, state: State, query: Query) -> NDArray[np.float64]: ...

    def drop(self, ids: Collection[str]) -> None: ...

    def count_only(self, counted: Sequence[bool]) -> None: ...


@dataclass
class _Cache:
    """What one group keeps until its stage ends."""

    uncached: NDArray[np.intp]
    """The units that take part, and are not in `batches`."""
    batches: list[UnitBatch] = field(default_factory=list)
    statistic: NDArray[np.float64] | None = None


@dataclass(frozen=True)
class _PreparedStage:
    stage: Stage
    first_step: int
    prepared: Any
    sample_rate: float
    caches: dict[int, _Cache] = field(default_factory=dict)


class Population:
    def __init__(
        self,
        context: Context,
        units: Units,
        *,
        secret: bytes,
        groups: int = 1,
        device: torch.device = CPU,
        on_fault: faults.OnFault = faults.count_as_zero,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        """Units past `cache_bytes` are encoded again at every step, with the same result."""
        self._context, self._units, self._groups = context, units, groups
        self._device, self._on_fault, self._room = device, on_fault, cache_bytes // groups
        keys = (int.from_bytes(keyed_hash(secret, each)[:8]) for each in units.ids)
        self._keys = np.fromiter(keys, np.uint64, len(units))
        self._present = np.ones(len(units), bool)
        self._by_key = np.argsort(self._keys)
        self._sorted_keys, self._counted = self._keys[self._by_key], np.ones(len(units), bool)
        self._current: _PreparedStage | None = None
        self._faulted = False

    def prepare(self, step: Step, state: State) -> None:
        """Begin the step's stage with this state, unless it has begun. It reads no unit."""
        stage, first_step = step.stage, step.index - step.in_stage
        if self._current and self._current.first_step == first_step:
            return
        if not isinstance(inspect.getattr_static(stage, "encode"), staticmethod):
            raise RefusedError(f"encode must be a static method in the stage {stage.name}, and keep nothing")
        self._current = None
        with reproducible_kernels():
            prepared = frozen(stage.prepare(self._context, state))
        self._current = _PreparedStage(stage, first_step, prepared, stage.sample_rate(self._context, state))

    def drop(self, ids: Collection[str]) -> None:
        """Leave these units out from now on. The stage stays prepared, so the others' vectors stay."""
        self._present &= np.fromiter((each not in ids for each in self._units.ids), bool, len(self._units))
        if self._current:
            self._current.caches.clear()

    def count_only(self, counted: Sequence[bool]) -> None:
        """One flag for each unit. The others add exactly zero, and are still computed.

        Skipping them would let a coordinator pick a cost that only one unit can pay, and time that unit.
        """
        self._counted = np.array(counted, bool)[self._by_key]
        for cache in self._current.caches.values() if self._current else ():
            cache.statistic = None

    def _counts(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return self._counted[np.searchsorted(self._sorted_keys, keys)]

    def clipped_sum(
        self, step: Step, state: State, query: Query, *, clipping: bool = True
    ) -> NDArray[np.float64]:
        """`clipping` is off only for the baselines of `simulate`."""
        cache, self._faulted = self._cache_for(step, state), False
        summed = ClippedSum(query, step.stage.clip, self._fault, clipping=clipping)
        with reproducible_kernels(), np.errstate(all="ignore"):
            if isinstance(query, SparseGradient):
                for index, values, loss, keys in sparse_gradients(
                    query, self.batches(step, state), self._fault
                ):
                    summed.add_sparse_gradients(index, values, loss / query.max_loss, self._counts(keys))
                return summed.total
            if not isinstance(query, Statistic):
                computed = unit_gradients(query, self.batches(step, state), self._device, self._fault)
                for gradients, losses, keys in gathered(computed):
                    summed.add_gradients(
                        gradients,
                        losses.numpy(force=True) / query.max_loss,
                        self._counts(keys),
                    )
                return summed.total
            if cache.statistic is None:
                summed.add_statistics(self._encode(cache.uncached, sparse_vector), self._counts)
                cache.statistic = summed.total
        return cache.statistic.copy()

    def batches(self, step: Step, state: State) -> Iterator[UnitBatch]:
        cache = self._cache_for(step, state)
        yield from (batch.at(step.index) for batch in cache.batches)
        batches, overflow = list(cache.batches), [self._keys[:0]]
        room = self._room - sum(batch.nbytes for batch in batches)
        for batch in batched(self._encode(cache.uncached, stackable)):
            room -= batch.nbytes
            if room >= 0:
                batches.append(batch)
            else:
                overflow.append(batch.keys)
            yield batch.at(step.index)
        cache.batches = batches
        cache.uncached = cache.uncached[np.isin(self._keys[cache.uncached], np.concatenate(overflow))]

    def _cache_for(self, step: Step, state: State) -> _Cache:
        self.prepare(step, state)
        current = self._current
        assert current
        if step.group not in current.caches:
            members = np.flatnonzero(self._present & (self._keys % self._groups == step.group))
            uniform = draws(self._keys[members], _SAMPLING_DRAWS + current.first_step, 1)[:, 0]
            current.caches[step.group] = _Cache(members[uniform < current.sample_rate])
        return current.caches[step.group]

    def _encode(self, members: NDArray[np.intp], checked: Callable[[Inputs], Inputs]) -> Iterator[Encoded]:
        """`checked` raises for inputs that would fail later, when they are joined with other units'."""
        for member, key in zip(members.tolist(), self._keys[members].tolist(), strict=True):
            try:
                inputs = self._inputs_of(self._units[member], key)
                inputs = inputs and checked(inputs)
            except Exception as error:
                faults.raise_unless_the_units_own(error)
                self._fault(error)
                continue
            if inputs:
                yield Encoded(key, inputs)

    def _inputs_of(self, unit: Unit, key: int) -> Inputs | None:
        current = self._current
        assert current
        # Copies, since a slice of the silo's table would lead back to all of it.
        own = Unit(unit.id, {name: column.copy() for name, column in unit.rows.items()})
        return current.stage.encode(current.prepared, own, np.random.default_rng([key, current.first_step]))

    def _fault(self, error: Exception) -> None:
        """Reports only a step's first fault, so that a crafted state cannot fill the log."""
        if not self._faulted:
            self._faulted = True
            self._on_fault(error)
