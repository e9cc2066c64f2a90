"""A large silo under torchrun: every rank sums a share of the units, and rank 0 is the agent.

Only rank 0 has the keys and the ledger, adds the noise, and talks to the coordinator. What the ranks tell
each other is not noised, so it must stay inside the silo's firewall.
"""

import json
import os
import signal
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from fedkg.engine.device_check import checked_device
from fedkg.engine.job import Job
from fedkg.engine.snapshot import Part
from fedkg.engine.spec import JobSpec
from fedkg.privacy.population import Summing
from fedkg.tables.location import located
from fedkg.tables.options import ReadOptions
from fedkg.task.registry import get_task
from fedkg.task.stage import Query, State, Step
from fedkg.task.units import Units
from fedkg_crypto.hashing import keyed_hashes
from fedkg_silo.registry import Dataset

_JOB, _PREPARE, _STEP, _DROP, _COUNT, _STOP = b"job", b"prepare", b"step", b"drop", b"count", b"stop"
_MAX_FIELDS = 8
# The other ranks wait in a broadcast for as long as there is no job.
_FOREVER = timedelta(days=36_500)


@contextmanager
def joined() -> Iterator[int]:
    """This process's rank, which is 0 without torchrun."""
    if not distributed.is_torchelastic_launched():
        yield 0
        return
    if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", timeout=_FOREVER)
    yield distributed.get_rank()
    if distributed.get_rank() == 0:
        _broadcast([_STOP])


def population(job: Job, dataset: Dataset, units: Units, *, secret: bytes) -> Summing:
    """Rank 0's `units`, shared out among the ranks if there are several."""
    if not distributed.is_initialized():
        return job.population(units, secret=secret, device=checked_device(job.task))
    source = json.dumps([dataset.task, str(dataset.path), dataset.options, units.ids]).encode()
    _broadcast([_JOB, job.spec.to_bytes(), job.public, secret, source])
    return _Leading(_Share(job, units, units.ids, secret))


class _Share:
    """Chosen by each unit's own id, because ranks on different hardware may round differently."""

    def __init__(self, job: Job, units: Units, listed: Sequence[str], secret: bytes) -> None:
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        hashes = enumerate(keyed_hashes(secret, units.ids))
        own = units.take([at for at, digest in hashes if int.from_bytes(digest[-8:]) % ranks == rank])
        self.population = job.population(own, secret=secret, device=checked_device(job.task))
        position = {unit: at for at, unit in enumerate(listed)}
        self._positions = [position[unit] for unit in own.ids]

    def count_only(self, flags: bytes) -> None:
        """One byte for each unit on rank 0's list."""
        self.population.count_only([bool(flags[at]) for at in self._positions])


def follow() -> None:
    """The whole life of a rank other than 0."""
    for number in signal.SIGTERM, signal.SIGINT:
        # torchrun signals every rank, and rank 0 needs the others to finish the step in hand.
        signal.signal(number, signal.SIG_IGN)
    message = _broadcast()
    while message[0] == _JOB:
        message = _follow_job(*message[1:5])


def _follow_job(spec: bytes, public: bytes, secret: bytes, source: bytes) -> list[bytes]:
    """Returns the first message that is not one of this job's steps."""
    job, (task, path, options, ids) = Job(JobSpec.from_bytes(spec), public), json.loads(source)
    # By rank 0's list, so that none is counted twice or after being forgotten, even if the file has changed.
    listed, units = set(ids), Units.none()
    if listed:  # Otherwise rank 0 may have been unable to read the file.
        table = job.adopt(task, get_task(task).read(located(path), ReadOptions.parse(options), strict=False))
        units = job.units(job.task.without(table, lambda unit: unit not in listed))
    own = _Share(job, units, ids, secret)
    share = own.population
    state: State = {}
    while (message := _broadcast())[0] in (_PREPARE, _STEP, _DROP, _COUNT):
        if message[0] == _COUNT:
            own.count_only(message[1])
            continue
        if message[0] == _DROP:
            share.drop(set(json.loads(message[1])))
            continue
        step, state = job.spec.steps[int(message[1])], {**state, **Part.unpack(message[2]).tensors}
        share.prepare(step, state)
        if message[0] == _STEP:
            _over_all_ranks(share.clipped_sum(step, state, step.stage.query(job.context, state)))
    return message


class _Leading:
    def __init__(self, own: _Share) -> None:
        self._own, self._share = own, own.population
        self._sent: State = {}

    def prepare(self, step: Step, state: State) -> None:
        # Rank 0 first, so that a state which cannot be prepared is refused before it reaches the others.
        self._share.prepare(step, state)
        self._send(_PREPARE, step, state)

    def clipped_sum(self, step: Step, state: State, query: Query) -> NDArray[np.float64]:
        self._send(_STEP, step, state)
        return _over_all_ranks(self._share.clipped_sum(step, state, query))

    def drop(self, ids: Collection[str]) -> None:
        _broadcast([_DROP, json.dumps(list(ids)).encode()])
        self._share.drop(ids)

    def count_only(self, counted: Sequence[bool]) -> None:
        _broadcast([_COUNT, bytes(counted)])
        self._own.count_only(bytes(counted))

    def _send(self, kind: bytes, step: Step, state: State) -> None:
        changed = {name: tensor for name, tensor in state.items() if tensor is not self._sent.get(name)}
        _broadcast([kind, b"%d" % step.index, Part.pack(changed).data])
        self._sent = state


def _over_all_ranks(summed: NDArray[np.float64]) -> NDArray[np.float64]:
    distributed.all_reduce(torch.from_numpy(summed))
    return summed


def _broadcast(fields: Sequence[bytes] = ()) -> list[bytes]:
    """Rank 0's fields, on every rank. Torch's own way to send objects would pickle them."""
    lengths = torch.tensor([*map(len, fields), *[0] * (_MAX_FIELDS - len(fields))])
    distributed.broadcast(lengths, 0)
    whole = bytearray(b"".join(fields) or int(lengths.sum()))
    distributed.broadcast(torch.frombuffer(whole, dtype=torch.uint8), 0)
    ends = lengths.cumsum(0).tolist()
    return [bytes(whole[begin:end]) for begin, end in zip([0, *ends], ends, strict=False)]
