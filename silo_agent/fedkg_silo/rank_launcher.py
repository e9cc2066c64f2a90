"""Starts one machine's ranks with torchrun's launcher, and tells a rank its place among all of them.

torchrun's own rendezvous listens on every interface, whatever address it is given. Here it is replaced by one
that opens no port: the launcher only watches its own machine's ranks, which find rank 0 themselves.
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import distributed
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from fedkg.errors import FedkgError
from fedkg_silo.rank_links import listen

LOOPBACK = "127.0.0.1"
_BACKEND = "fedkg-ranks"
_MACHINES, _MACHINE = "FEDKG_LAUNCHED_MACHINES", "FEDKG_LAUNCHED_MACHINE"


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    on_first_machine: bool
    host: str
    port: int | None
    """Where rank 0 listens. None under plain torchrun, whose store then passes the port on."""

    @classmethod
    def from_environment(cls) -> Self | None:
        """None unless a launcher started this process."""
        if not distributed.is_torchelastic_launched():
            return None
        rank, size, local = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        host = os.environ["MASTER_ADDR"]
        if _MACHINES not in os.environ:
            return cls(
                rank, size, rank == int(os.environ["LOCAL_RANK"]), LOOPBACK if size == local else host, None
            )
        machines, machine = int(os.environ[_MACHINES]), int(os.environ[_MACHINE])
        return cls(
            machine * local + rank, machines * local, not machine, host, int(os.environ["MASTER_PORT"])
        )


class _NoRendezvous(StaticTCPRendezvous):
    def get_backend(self) -> str:
        return self.run_id

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        leader = rendezvous.RendezvousStoreInfo(self.master_addr, self.master_port)
        store = distributed.HashStore()  # type: ignore[attr-defined]
        return rendezvous.RendezvousInfo(store, 0, 1, leader)


def without_rendezvous(
    backend: str, machines: int = 1, machine: int = 0, leader: tuple[str, int] | None = None
) -> rendezvous.RendezvousHandler:
    """For a launcher in this process. The ranks that it starts then know their place."""
    if leader is None:
        with listen(LOOPBACK, 0) as free:
            leader = free.getsockname()
    os.environ.update({_MACHINES: str(machines), _MACHINE: str(machine)})
    return _NoRendezvous(leader[0], leader[1], rank=0, world_size=1, run_id=backend, timeout=0)


def launch(
    arguments: Sequence[str],
    ranks: int,
    machines: int = 1,
    machine: int = 0,
    leader: tuple[str, int] | None = None,
) -> int:
    """Runs `python *arguments` once for each of this machine's ranks, and gives the exit code."""
    handler = without_rendezvous(_BACKEND, machines, machine, leader)
    rendezvous.rendezvous_handler_registry.register(_BACKEND, lambda _: handler)
    with tempfile.TemporaryDirectory() as scratch:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=_BACKEND,
            rdzv_backend=_BACKEND,
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(scratch),
        )
        try:
            elastic_launch(config, sys.executable)(*arguments)
        except SignalException:
            return 0
        except ChildFailedError as failure:
            # The rank has said why. A code below zero is a signal's.
            return max(failure.get_first_failure()[1].exitcode, FedkgError.exit_code)
    return 0
