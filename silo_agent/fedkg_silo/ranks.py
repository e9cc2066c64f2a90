"""A large silo under torchrun: every rank sums a share of the units, and rank 0 is the agent.

Only rank 0 has the keys and the ledger, adds the noise, and talks to the coordinator. What the ranks tell
each other is not noised, so it must stay inside the silo's firewall.
"""

import json
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from fedkg.engine.job import Job
from fedkg.engine.plan import Step
from fedkg.engine.snapshot import Part
from fedkg.engine.spec import JobSpec
from fedkg.privacy.population import Summing
from fedkg.tables.options import ReadOptions
from fedkg.task.stage import Query, State
from fedkg.task.units import Units
from fedkg_silo.registry import Dataset

Item = TypeVar("Item")

_JOB, _STEP, _STOP = b"job", b"step", b"stop"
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


def population(job: Job, dataset: Dataset, units: Units, *, group_key: bytes) -> Summing:
    """Rank 0's `units`, shared out among the ranks if there are several."""
    if not distributed.is_initialized():
        return job.population(units, group_key=group_key)
    source = json.dumps([str(dataset.path), dataset.options, units.ids]).encode()
    _broadcast([_JOB, job.spec.to_bytes(), job.public, group_key, source])
    own = _share_of(range(len(units)))
    share = Units(_share_of(units.ids), lambda number: units.rows_of(own[number]))
    return _Leading(job.population(share, group_key=group_key))


def follow() -> None:
    """The whole life of a rank other than 0."""
    for number in signal.SIGTERM, signal.SIGINT:
        # torchrun signals every rank, and rank 0 needs the others to finish the step in hand.
        signal.signal(number, signal.SIG_IGN)
    message = _broadcast()
    while message[0] == _JOB:
        message = _follow_job(*message[1:5])


def _follow_job(spec: bytes, public: bytes, group_key: bytes, source: bytes) -> list[bytes]:
    """Returns the first message that is not one of this job's steps."""
    job, (path, options, ids) = Job(JobSpec.from_bytes(spec), public), json.loads(source)
    # By rank 0's list, so that none is counted twice or after being forgotten, even if the file has changed.
    own = set(_share_of(ids))
    table = job.task.read(Path(path), ReadOptions.parse(options), strict=False)
    table = job.task.without(table, lambda unit: unit not in own)
    share = job.population(job.units(table), group_key=group_key)
    state: State = {}
    while (message := _broadcast())[0] == _STEP:
        step, state = job.spec.steps[int(message[1])], {**state, **Part.unpack(message[2]).tensors}
        _over_all_ranks(share.clipped_sum(step, state, job.track.query(step, state)))
    return message


class _Leading:
    def __init__(self, share: Summing) -> None:
        self._share = share
        self._sent: State = {}

    def clipped_sum(self, step: Step, state: State, query: Query) -> NDArray[np.float64]:
        changed = {name: tensor for name, tensor in state.items() if tensor is not self._sent.get(name)}
        _broadcast([_STEP, b"%d" % step.index, Part.pack(changed).data])
        self._sent = state
        return _over_all_ranks(self._share.clipped_sum(step, state, query))


def _share_of(everyone: Sequence[Item]) -> Sequence[Item]:
    return everyone[distributed.get_rank() :: distributed.get_world_size()]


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
