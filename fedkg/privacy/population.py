"""A silo's units for one job: dealt into groups, encoded one at a time, and kept for reuse."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from fedkg.plan import Step
from fedkg.privacy.batching import Encoded, PaddedBatch, batched
from fedkg.track import SharedTrack, State
from fedkg.unit import Unit
from fedkg_crypto.hashing import keyed_hash

log = logging.getLogger(__name__)

# Past this, units are encoded again at every step. The result is the same.
_KEPT_BYTES = 3 << 30


def _number(key: bytes, unit: Unit) -> int:
    return int.from_bytes(keyed_hash(key, unit.id)[:8], "big")


class Population:
    def __init__(
        self, track: SharedTrack, units: Iterable[Unit], *, seed: int, groups: int = 1, group_key: bytes = b""
    ) -> None:
        self._track = track
        self._groups: list[list[tuple[int, Unit]]] = [[] for _ in range(groups)]
        for unit in units:
            group = _number(group_key, unit) % groups if groups > 1 else 0
            self._groups[group].append((_number(seed.to_bytes(8, "big"), unit), unit))
        self._stage_start = -1
        self._kept: dict[int, list[PaddedBatch]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._groups))

    def batches(self, step: Step, state: State) -> Iterator[PaddedBatch]:
        stage_start = step.index - step.in_stage
        if stage_start != self._stage_start:
            self._stage_start, self._kept = stage_start, {}
        kept = self._kept.get(step.group)
        for batch in self._encode_and_keep(step, state) if kept is None else kept:
            yield batch.at(step.index)

    def _encode_and_keep(self, step: Step, state: State) -> Iterator[PaddedBatch]:
        room = _KEPT_BYTES // len(self._groups)
        batches: list[PaddedBatch] = []
        for batch in batched(self._encode(step, state)):
            room -= batch.nbytes
            batches = [*batches, batch] if room >= 0 else []
            yield batch
        if room >= 0:
            self._kept[step.group] = batches

    def _encode(self, step: Step, state: State) -> Iterator[Encoded]:
        faults = 0
        for key, unit in self._groups[step.group]:
            try:
                inputs = self._track.encode(
                    step, state, unit, np.random.default_rng([key, self._stage_start])
                )
            except Exception:
                # Raising would let one unit silence the whole silo, which the coordinator would see.
                faults += 1
                if faults == 1:
                    log.exception("a unit could not be encoded and counts as zero")
                continue
            if inputs:
                yield Encoded(key, inputs)
