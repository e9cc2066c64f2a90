"""Small synthetic federations of real processes, for tests."""

import json
import os
import re
import time
from pathlib import Path

import numpy as np

from fedkg.tables.write import write_csv
from fedkg_cli.admin.connection import connect
from fedkg_cli.federation import COORDINATOR
from fedkg_cli.forking import ForkingFederation, start_fork_server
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


class Federation(ForkingFederation):
    def __init__(self, folder, **options):
        start_fork_server(["opacus"])
        super().__init__(folder, **options)
        self.faults = {}
        """By service: a function that its process calls when it starts. See faults.py."""

    def launch(self, name, words):
        return self.fork(name, words, [self.log(name)] * 2, self.faults.get(name))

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
