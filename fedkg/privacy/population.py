"""A silo's units for one job: dealt into groups, encoded one at a time, and summed."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedkg.engine.plan import Step
from fedkg.privacy.batching import Encoded, UnitBatch, batched, draws
from fedkg.privacy.clipping import sum_gradients, sum_statistics
from fedkg.task.stage import Query, SharedTrack, State, Statistic
from fedkg.task.units import Units
from fedkg_crypto.hashing import keyed_hash

log = logging.getLogger(__name__)

# Units past this are encoded again at every step. The result is the same.
_KEPT_BYTES = 3 << 30
# A part of each unit's stream of draws that no step reaches.
_LOTS = 1 << 63


def _numbers(key: bytes, ids: Sequence[str]) -> NDArray[np.uint64]:
    return np.fromiter((int.from_bytes(keyed_hash(key, each)[:8]) for each in ids), np.uint64, len(ids))


class Summing(Protocol):
    """A population, or several that share out one silo's units."""

    def clipped_sum(self, step: Step, state: State, query: Query) -> NDArray[np.float64]: ...


@dataclass
class _Kept:
    """What one group keeps until its stage ends."""

    remaining: NDArray[np.intp]
    """The units that take part, and are not in `batches`."""
    batches: list[UnitBatch] = field(default_factory=list)
    statistic: NDArray[np.float64] | None = None


class Population:
    def __init__(
        self, track: SharedTrack, units: Units, *, seed: int, groups: int = 1, group_key: bytes = b""
    ) -> None:
        self._track, self._units, self._room = track, units, _KEPT_BYTES // groups
        self._keys = _numbers(seed.to_bytes(8), units.ids)
        self._groups = _numbers(group_key, units.ids) % groups if groups > 1 else np.zeros(len(units), int)
        self._stage_start = -1
        self._kept: dict[int, _Kept] = {}

    def clipped_sum(
        self, step: Step, state: State, query: Query, *, clipping: bool = True
    ) -> NDArray[np.float64]:
        """`clipping` is off only for the baselines of `simulate`."""
        if not isinstance(query, Statistic):
            return sum_gradients(query, self.batches(step, state, query), step.stage.clip, clipping=clipping)
        kept = self._kept_for(step, query)
        if kept.statistic is None:
            units = self._encode(step, state, kept.remaining)
            kept.statistic = sum_statistics(query, units, step.stage.clip, clipping=clipping)
        return kept.statistic.copy()

    def batches(self, step: Step, state: State, query: Query) -> Iterator[UnitBatch]:
        kept = self._kept_for(step, query)
        yield from (batch.at(step.index) for batch in kept.batches)
        batches, spilt = list(kept.batches), [self._keys[:0]]
        room = self._room - sum(batch.nbytes for batch in batches)
        for batch in batched(self._encode(step, state, kept.remaining)):
            room -= batch.nbytes
            if room >= 0:
                batches.append(batch)
            else:
                spilt.append(batch.keys)
            yield batch.at(step.index)
        kept.batches = batches
        kept.remaining = kept.remaining[np.isin(self._keys[kept.remaining], np.concatenate(spilt))]

    def _kept_for(self, step: Step, query: Query) -> _Kept:
        stage_start = step.index - step.in_stage
        if stage_start != self._stage_start:
            self._stage_start, self._kept = stage_start, {}
        if step.group not in self._kept:
            members = np.flatnonzero(self._groups == step.group)
            lots = draws(self._keys[members], _LOTS + stage_start, 1)[:, 0]
            self._kept[step.group] = _Kept(members[lots < query.portion])
        return self._kept[step.group]

    def _encode(self, step: Step, state: State, members: NDArray[np.intp]) -> Iterator[Encoded]:
        faults = 0
        for member, key in zip(members.tolist(), self._keys[members].tolist(), strict=True):
            try:
                rng = np.random.default_rng([key, self._stage_start])
                inputs = self._track.encode(step, state, self._units[member], rng)
            except Exception:
                # Raising would let one unit silence the whole silo, which the coordinator would see.
                faults += 1
                if faults == 1:
                    log.exception("a unit could not be encoded and counts as zero")
                continue
            if inputs:
                yield Encoded(key, inputs)
