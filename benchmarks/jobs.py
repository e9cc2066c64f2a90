"""A whole default job: `simulate` beside `demo`, then its steps over a link with a delay. Prints Markdown."""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from processes import cpu_s, gigabytes
from timing import print_table

from fedkg.service.settings import toml_value
from fedkg.task.base import Task
from fedkg.task.data_folder import public_file, silo_files
from fedkg.transport.address import host_and_port
from fedkg_cli.federation import COORDINATOR, LocalFederation
from fedkg_silo.home import Home


class Link(threading.Thread):
    """Passes connections on after half a round trip each way, and counts their bytes. It loses nothing."""

    def __init__(self, address, target, round_trip_s):
        super().__init__(daemon=True)
        self._address, self._target, self._delay = address, target, round_trip_s / 2
        self.carried = {"up": 0, "down": 0}

    def run(self):
        async def serve():
            await (await asyncio.start_server(self._join, *host_and_port(self._address))).serve_forever()

        asyncio.run(serve())

    async def _join(self, reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*host_and_port(self._target))
            await asyncio.gather(
                self._carry("up", reader, far_writer), self._carry("down", far_reader, writer)
            )
        writer.close()

    async def _carry(self, way, reader, writer):
        later = asyncio.get_running_loop().call_later
        while data := await reader.read(1 << 20):
            self.carried[way] += len(data)
            later(self._delay, writer.write, data)
        later(self._delay, writer.close)


def seconds_of(verb, task, data, flags):
    with tempfile.TemporaryDirectory() as out:
        began, words = time.monotonic(), [verb, task.name, "--data", data, "--out", out, *flags]
        subprocess.run([sys.executable, "-m", "fedkg_cli", *words], check=True, capture_output=True)
        return time.monotonic() - began


def over_a_link(federation, task, data, flags, round_trip_ms):
    files, listen = silo_files(data), federation.free_address()
    link = Link(federation.address, listen, round_trip_ms / 1000)
    link.start()
    federation.start_coordinator("--listen", listen)
    federation.enrol({name: ["--task", task.name, "--data", file] for name, file in files.items()})
    for name in files:
        federation.start(name)
    public = ["--catalog", file] if (file := public_file(task, data)) else []
    federation.run(COORDINATOR, "admin", "submit", task.name, *public, *flags)
    homes = [Home(federation.home(name) / "silo") for name in files]
    while not all(home.registry.now().dataset(None).fitted_job for home in homes):
        federation.check()
        time.sleep(0.5)
    releases = [entry.fields["time"] for entry in homes[0].journal.entries() if entry.event == "release"]
    steps_s = (datetime.fromisoformat(releases[-1]) - datetime.fromisoformat(releases[0])).total_seconds()
    agents, hub = [federation.services[name].pid for name in files], federation.services[COORDINATOR].pid
    return [
        *(round_trip_ms, len(releases), f"{steps_s:.1f}"),
        *(f"{count / len(files) / 1e6:.1f}" for count in link.carried.values()),
        *(f"{max(map(cpu_s, agents)):.0f}", f"{max(gigabytes('VmHWM', pid) for pid in agents):.1f}"),
        *(f"{cpu_s(hub):.0f}", f"{gigabytes('VmHWM', hub):.1f}"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Task)
    parser.add_argument(
        "data", type=Path, nargs="?", help="a data folder; by default the demo's synthetic one"
    )
    parser.add_argument("--round-trips", type=int, nargs="*", default=[0, 50], metavar="MS")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        task, data = given.task, given.data or Path(scratch, "data")
        settings = {} if given.data else task.write_demo_data(data)
        settings = task.suggest_settings(map(task.read, silo_files(data).values()), settings)
        flags = [f"--set={name}={toml_value(value)}" for name, value in settings.items()]
        alone, networked = (seconds_of(verb, task, data, flags) for verb in ("simulate", "demo"))
        print_table(
            ["simulate, s", "demo, s", "ratio"], [[round(alone), round(networked), networked / alone]]
        )
        rows = []
        for round_trip in given.round_trips:
            with LocalFederation(Path(scratch, str(round_trip))) as federation:
                rows.append(over_a_link(federation, task, data, flags, round_trip))
    columns = ["round trip, ms", "steps", "their seconds", "MB up a silo", "MB down"]
    print_table([*columns, "an agent's CPU s", "GB", "the coordinator's CPU s", "GB"], rows)


if __name__ == "__main__":
    main()
