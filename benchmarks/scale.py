"""One large silo's time and memory in a default next-place job among real processes. Prints Markdown.

Its users have 50 synthetic check-ins each, at 25 random places. The two other silos are tiny. Every
option is the default, and the run fails if a step is lost. Waits of under 3 seconds are not seen.
"""

import argparse
import tempfile
import time
from pathlib import Path

import reading
from processes import cpu_s, gigabytes
from timing import print_table

from fedkg_cli.admin.connection import connect
from fedkg_cli.federation import COORDINATOR, LocalFederation
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.home import Home

SIZES = ["2000x10000", "20000x10000", "2000x100000"]


def measure(federation, users, places):
    folder, silos = federation.folder, {"large": users, "b": 10, "c": 10}
    reading.write_catalog(folder / "catalog.csv", places)
    for name, count in silos.items():
        reading.in_new_process(reading.write_check_ins, folder / f"{name}.csv", 50 * count, count, places)
    federation.start_coordinator()
    federation.enrol({name: ["--task=poi", "--data", folder / f"{name}.csv"] for name in silos})
    began = time.monotonic()
    for name in silos:
        federation.start(name)
    federation.run(COORDINATOR, "admin", "submit", "poi", "--catalog", folder / "catalog.csv")
    large, agent = Home(federation.home("large") / "silo"), federation.services["large"].pid
    longest_wait_s = 0
    with connect(federation.home(COORDINATOR)) as client:
        while not large.registry.now().dataset("poi").fitted_job:
            federation.check()
            [job] = client.call(client.stub.ListJobs, wire.JobChoice(number=1)).jobs
            if job.steps_lost or job.state in ("paused", "failed"):
                raise SystemExit(f"the job lost {job.steps_lost} steps, and is {job.state} {job.why}")
            longest_wait_s = max([longest_wait_s, *(wait.waited_s for wait in job.waits)])
            time.sleep(0.5)
        [job] = client.call(client.stub.ListJobs, wire.JobChoice(number=1)).jobs
    hub = federation.services[COORDINATOR].pid
    seconds = time.monotonic() - began, cpu_s(agent), cpu_s(hub)
    return [
        f"{users:,}",
        f"{places:,}",
        f"{job.steps_lost} of {job.steps}",
        longest_wait_s,
        *map(round, seconds),
        *(f"{gigabytes('VmHWM', pid):.1f}" for pid in (agent, hub)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="USERSxPLACES")
    rows = []
    for size in parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as folder, LocalFederation(Path(folder)) as federation:
            rows.append(measure(federation, *map(int, size.split("x"))))
    columns = ["wall s", "agent, CPU s", "coordinator, CPU s", "agent, peak GB", "coordinator, peak GB"]
    print_table(["users", "places", "steps lost", "longest wait s", *columns], rows)


if __name__ == "__main__":
    main()
