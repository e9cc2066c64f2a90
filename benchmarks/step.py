"""Wall time of a step with no learning, among real processes, beside its floor. Prints Markdown.

The floor is one bare mutual-TLS gRPC round trip to every silo, a flush in each, and one in the coordinator.
"""

import argparse
import asyncio
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median

from fedkg.transport.client import open_channel  # isort: skip  # before gRPC reads the environment

import grpc
from jobs import Link
from timing import print_table

from fedkg.transport.credentials import Credentials
from fedkg_cli.admin.connection import connect
from fedkg_cli.federation import COORDINATOR, LocalFederation
from fedkg_coordinator.home import Home
from fedkg_crypto.certificates import TlsKey
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.home import Home as SiloHome

SPELL_S, SPELLS = 2.0, 3


class IdleFederation(LocalFederation):
    def begin(self, names, round_trip_ms=0):
        # All that installing a package does to register its task.
        (installed := self.folder / "idle-1.dist-info").mkdir()
        (installed / "METADATA").write_text("Name: idle\nVersion: 1\n")
        (installed / "entry_points.txt").write_text("[fedkg.tasks]\nidle = idle_task:IdleTask\n")
        paths = self.folder, Path(__file__).parent, *sys.path
        self.environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        if round_trip_ms:
            Link(self.address, listen := self.free_address(), round_trip_ms / 1000).start()
        self.start_coordinator(*(["--listen", listen] if round_trip_ms else []))
        self.enrol({name: ["--task=idle", "--data", __file__] for name in names})
        for name in names:
            self.start(name)
        self.run(COORDINATOR, "admin", "submit", "idle", "--least-cohort", len(names))
        self.warm_up()

    def warm_up(self):
        enough = self.job().steps_done + 10
        while self.job().steps_done < enough:
            self.check()
            time.sleep(0.5)

    def job(self):
        with connect(self.home(COORDINATOR)) as client:
            return client.call(client.stub.ListJobs, wire.JobChoice(number=1)).jobs[0]

    def seconds_a_step(self):
        self.run(COORDINATOR, "admin", "resume", 1)
        self.warm_up()
        began, before = time.monotonic(), self.job()
        time.sleep(SPELL_S)
        spent, after = time.monotonic() - began, self.job()
        assert after.state == "running" and not after.steps_lost
        self.run(COORDINATOR, "admin", "pause", 1)
        return spent / (after.steps_done - before.steps_done)


def flusher(path):
    """Overwrites a page, as SQLite mostly does in its log."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT)
    return lambda: (os.pwrite(file, bytes(4096), 0), os.fdatasync(file))


def bare_silo(home, address):
    credentials = Credentials.read(home / "silo/credentials.json").model_copy(update={"address": address})
    exchange, flush = open_channel(credentials).unary_unary("/bare/Exchange"), flusher(home / "flushed")
    with suppress(grpc.RpcError):
        while exchange(b"", wait_for_ready=True, timeout=120):
            flush()


async def bare_seconds_a_step(federation, names):
    hub, key = Home(federation.home(COORDINATOR) / "coordinator"), TlsKey()
    issued = hub.authority.issue_server(
        key, hub.settings.certificate_names, hub.settings.certificate_lifetime
    )
    pair, roots = (key.to_pem().encode(), issued.pem.encode()), hub.authority.certificate.pem.encode()
    flush, address, ends = flusher(hub.folder / "flushed"), federation.free_address(), []
    everyone = asyncio.Barrier(len(names))

    async def exchange(request, context):
        if await everyone.wait() == len(names) - 1:
            flush()
            ends.append(time.monotonic())
        return b"on" if ends[-1] - ends[0] < 0.5 + SPELL_S else b""

    server = grpc.aio.server()
    handlers = {"Exchange": grpc.unary_unary_rpc_method_handler(exchange)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", handlers)])
    server.add_secure_port(address, grpc.ssl_server_credentials([pair], roots, require_client_auth=True))
    await server.start()
    spawn = multiprocessing.get_context("spawn")
    silos = [spawn.Process(target=bare_silo, args=(federation.home(name), address)) for name in names]
    for silo in silos:
        silo.start()
    for silo in silos:
        await asyncio.to_thread(silo.join)
    await server.stop(0)
    warm = [end for end in ends if end > ends[0] + 0.5]
    return (warm[-1] - warm[0]) / (len(warm) - 1)


async def measure(silos):
    names = [f"silo-{number}" for number in range(silos)]
    with tempfile.TemporaryDirectory() as folder, IdleFederation(Path(folder)) as federation:
        federation.begin(names)
        federation.run(COORDINATOR, "admin", "pause", 1)
        spells = [
            (federation.seconds_a_step(), await bare_seconds_a_step(federation, names)) for _ in range(SPELLS)
        ]
    ours, floor = map(median, zip(*spells, strict=True))
    return [silos, f"{1000 * ours:.2f}", f"{1000 * floor:.2f}", f"{ours / floor:.1f}"]


def over_a_link(values, round_trip_ms):
    """By three silos' ledgers."""
    with tempfile.TemporaryDirectory() as folder, IdleFederation(Path(folder)) as federation:
        federation.environment["IDLE_VALUES"] = str(values)
        federation.begin(["a", "b", "c"], round_trip_ms)
        entries = SiloHome(federation.home("a") / "silo").journal.entries()
        times = [datetime.fromisoformat(each.fields["time"]) for each in entries if each.event == "release"]
    seconds = median((later - earlier).total_seconds() for earlier, later in pairwise(times))
    return [f"{values:,}", round_trip_ms, f"{1000 * seconds:.0f}"]


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("silos", type=int, nargs="*", default=[3, 30])
    parser.add_argument("--values", type=int, help="time a model and a release of this size instead")
    parser.add_argument("--round-trip", type=int, default=50, metavar="MS", help="for --values")
    given = parser.parse_args()
    if given.values:
        print_table(["values", "round trip, ms", "a step, ms"], [over_a_link(given.values, given.round_trip)])
    else:
        print_table(["silos", "a step, ms", "floor, ms", "ratio"], [await measure(n) for n in given.silos])


if __name__ == "__main__":
    asyncio.run(main())
