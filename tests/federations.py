"""Small synthetic federations of real processes, for tests."""

import json
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path

import numpy as np

from fedkg.tables.write import write_csv
from fedkg_cli.admin.connection import connect
from fedkg_cli.federation import COORDINATOR, LocalFederation
from fedkg_cli.main import main
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.home import Home

PLACES = 40
QUICK = ("--set", "stgan=false", "--set", "gkd=false")
"""Leaves the slowest stages out of a job, for tests of the services rather than of learning."""


def write_town(folder, silos, users=6, visits=14):
    """A data folder in which each user keeps returning to a few of the town's places."""
    rng = np.random.default_rng(0)
    ids = np.array([f"place-{n}" for n in range(PLACES)], object)
    latitude, longitude = 48 + rng.random(PLACES) / 20, 11 + rng.random(PLACES) / 20
    (folder / "silos").mkdir(parents=True)
    catalog = {"poi_id": ids, "latitude": latitude, "longitude": longitude}
    write_csv(catalog | {"category": [f"kind-{n % 4}" for n in range(PLACES)]}, folder / "catalog.csv")
    for silo in silos:
        habits = rng.integers(PLACES, size=(users, 5))
        places = np.take_along_axis(habits, rng.integers(5, size=(users, visits)), 1).ravel()
        hours = rng.integers(2, 40, size=(users, visits)).cumsum(1).ravel()
        columns = {
            "user_id": np.repeat([f"{silo}-user-{n}" for n in range(users)], visits),
            "timestamp": [f"{np.datetime64('2025-01-01T00:00:00') + 3600 * hour}Z" for hour in hours],
        }
        write_csv(
            columns | {name: values[places] for name, values in catalog.items()}, folder / f"silos/{silo}.csv"
        )
    return folder


def wait_for(condition, what="", timeout=240, pause=0.03):
    """The condition's first true value."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < end, f"timed out waiting for {what or condition}"
        time.sleep(pause)
    return value


def listening_ports(pid):
    sockets = {os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    inodes = {match[1] for name in sockets if (match := re.search(r"socket:\[(\d+)", name))}
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A" and row[9] in inodes}


_FORKS = multiprocessing.get_context("forkserver")
# Loading these takes seconds, which hundreds of restarts cannot afford. gRPC does not survive a fork.
_FORKS.set_forkserver_preload(["fedkg.privacy.release", "fedkg.privacy.accounting"])


def _run_command(words, log, environment, fault):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if fault:
        fault()
    sys.argv = ["fedkg", *words]
    main()


class Service(_FORKS.Process):
    """A command in a process of its own, with as much of Popen's interface as a federation uses."""

    returncode = property(lambda self: self.exitcode)

    def poll(self):
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self.join(timeout)
        return self.exitcode


class Federation(LocalFederation):
    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.faults = {}
        """By service: a function that its process calls when it starts. See faults.py."""

    def launch(self, name, words):
        self.log(name).touch()
        words = [*map(str, words), "--home", str(self.home(name))]
        service = Service(
            target=_run_command, args=(words, self.log(name), self.environment, self.faults.get(name))
        )
        service.start()
        self._started.append(service)
        return service

    def set_up(self, silos, *, init=(), policy=(), start=True):
        self.data = write_town(self.folder / "data", silos)
        self.start_coordinator(*init)
        lines = [f"--policy={line}" for line in ("epsilon_total=100", *policy)]
        self.enrol(
            {name: ["--task=poi", "--data", self.data / f"silos/{name}.csv", *lines] for name in silos}
        )
        for name in silos if start else ():
            self.start(name)
        return self

    def admin(self, *words):
        return self.run(COORDINATOR, "admin", *words)

    def listed(self, name, *words):
        return json.loads(self.run(name, *words, "--json"))

    def submit(self, *options):
        words = "admin", "submit", "poi", "--catalog", self.data / "catalog.csv", *options
        return self.listed(COORDINATOR, *words)["number"]

    def job(self, number):
        with connect(self.home(COORDINATOR)) as client:
            return client.call(client.stub.ListJobs, wire.JobChoice(number=number)).jobs[0]

    def wait_for_job(self, number, condition, timeout=240):
        def reached():
            self.check()
            job = self.job(number)
            assert job.state != "failed", job.why
            return condition(job) and job

        return wait_for(reached, f"job {number}", timeout, pause=0.2)

    def finish(self, number, timeout=240):
        return self.wait_for_job(number, lambda job: job.state == "finished", timeout)

    def silo(self, name):
        return Home(self.home(name) / "silo")

    def events(self, name, event):
        return [entry.fields for entry in self.silo(name).journal.entries() if entry.event == event]
