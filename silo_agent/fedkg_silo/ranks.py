"""A large silo in several processes: every rank sums a share of the units, and rank 0 is the agent.

Only rank 0 has the silo's keys and the ledger, adds the noise, and talks to the coordinator. What the ranks
tell each other is not noised, and travels over `rank_links`.
"""

import json
import signal
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch.distributed.rendezvous import rendezvous

from fedkg.engine.device_check import checked_device
from fedkg.engine.job import Job
from fedkg.engine.snapshot import Part
from fedkg.engine.spec import JobSpec
from fedkg.privacy.population import Summing
from fedkg.service import logs
from fedkg.tables.location import located
from fedkg.tables.options import ReadOptions
from fedkg.task.registry import get_task
from fedkg.task.stage import Query, State, Step
from fedkg.task.units import Units
from fedkg_crypto.hashing import keyed_hashes
from fedkg_silo import rank_links
from fedkg_silo.rank_launcher import Placement
from fedkg_silo.registry import Dataset

_JOB, _PREPARE, _STEP, _DROP, _COUNT, _STOP = b"job", b"prepare", b"step", b"drop", b"count", b"stop"
_PORT_KEY = "fedkg rank 0 port"


@dataclass
class _Ranks:
    """This process's links: rank 0 has one to each of the others, and they have one to it."""

    rank: int = 0
    size: int = 1
    links: list[rank_links.Link] = field(default_factory=list)
    sums_due: bool = False

    def broadcast(self, fields: Sequence[bytes]) -> None:
        if self.sums_due:
            # Rank 0 failed in its own share. The others' sums must not pass for a later step's.
            self.add_sums(None)
        for link in self.links:
            link.send(fields)
        self.sums_due = fields[0] == _STEP

    def add_sums(self, total: NDArray[np.float64] | None) -> None:
        for link in self.links:
            [summed] = link.receive()
            if total is not None:
                total += np.frombuffer(summed, "<f8")
        self.sums_due = False


_ranks = _Ranks()


@contextmanager
def joined(home: Path) -> Iterator[int]:
    """This process's rank, which is 0 if no launcher started it. `home` holds the ranks' key."""
    place = Placement.from_environment()
    if place and place.size > 1:
        _ranks.rank, _ranks.size, _ranks.links = place.rank, place.size, _link(place, home)
        if place.rank and place.on_first_machine:
            for number in signal.SIGTERM, signal.SIGINT:
                # The launcher signals every rank, and rank 0 needs the others to finish the step in hand.
                signal.signal(number, signal.SIG_IGN)
    yield _ranks.rank
    if _ranks.rank == 0:
        _ranks.broadcast([_STOP])


def _link(place: Placement, home: Path) -> list[rank_links.Link]:
    key = home / rank_links.KEY_FILE
    if place.on_first_machine:
        rank_links.make_key(key)
    # Anyone may write to torchrun's store, but a false port only leads to a failed handshake.
    store = None if place.port else next(rendezvous("env://"))[0]
    if place.rank:
        port = int(store.get(_PORT_KEY)) if store else place.port
        return [rank_links.connect(place.host, port or 0, key, place.rank, place.size)]
    with rank_links.listen(place.host, place.port or 0) as listener:
        if store:
            logs.warning(
                "torchrun listens on every interface; use `--rdzv-backend fedkg` or `silo run --ranks`"
            )
            store.set(_PORT_KEY, str(listener.getsockname()[1]))
        logs.info("waiting for the other ranks", ranks=place.size, key=str(key))
        return rank_links.accept_all(listener, key, place.size)


def population(job: Job, dataset: Dataset, units: Units, *, secret: bytes) -> Summing:
    """Rank 0's `units`, shared out among the ranks if there are several."""
    if _ranks.size == 1:
        return job.population(units, secret=secret, device=checked_device(job.task))
    source = json.dumps([dataset.task, str(dataset.path), dataset.options, units.ids]).encode()
    _ranks.broadcast([_JOB, job.spec.to_bytes(), job.public, secret, source])
    return _Leading(_Share(job, units, units.ids, secret))


class _Share:
    """Chosen by each unit's own id, because ranks on different hardware may round differently."""

    def __init__(self, job: Job, units: Units, listed: Sequence[str], secret: bytes) -> None:
        rank, ranks = _ranks.rank, _ranks.size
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
    [leader] = _ranks.links
    message = leader.receive()
    while message[0] == _JOB:
        message = _follow_job(leader, *message[1:])


def _follow_job(
    leader: rank_links.Link, spec: bytes, public: bytes, secret: bytes, source: bytes
) -> list[bytes]:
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
    while (message := leader.receive())[0] in (_PREPARE, _STEP, _DROP, _COUNT):
        if message[0] == _COUNT:
            own.count_only(message[1])
            continue
        if message[0] == _DROP:
            share.drop(set(json.loads(message[1])))
            continue
        step, state = job.spec.steps[int(message[1])], {**state, **Part.unpack(message[2]).tensors}
        share.prepare(step, state)
        if message[0] == _STEP:
            summed = share.clipped_sum(step, state, step.stage.query(job.context, state))
            leader.send([summed.astype("<f8", copy=False).data.cast("B")])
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
        total = self._share.clipped_sum(step, state, query)
        _ranks.add_sums(total)
        return total

    def drop(self, ids: Collection[str]) -> None:
        _ranks.broadcast([_DROP, json.dumps(list(ids)).encode()])
        self._share.drop(ids)

    def count_only(self, counted: Sequence[bool]) -> None:
        _ranks.broadcast([_COUNT, bytes(counted)])
        self._own.count_only(bytes(counted))

    def _send(self, kind: bytes, step: Step, state: State) -> None:
        changed = {name: tensor for name, tensor in state.items() if tensor is not self._sent.get(name)}
        _ranks.broadcast([kind, b"%d" % step.index, Part.pack(changed).data])
        self._sent = state
