"""Milliseconds for one answer over HTTP and through Python, from a small and a large silo. Prints Markdown.

The floor is `/health` on the same connection. The data are synthetic.
"""

import http.client
import json
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import reading
from timing import print_table

import fedkg
from fedkg.task.registry import get_task
from fedkg_cli.federation import LocalFederation
from fedkg_silo.home import Home
from fedkg_silo.versions import Versions

REQUESTS = 500


def percentiles(calls):
    """p50 and p99 in milliseconds. The first call builds the indexes, and is not counted."""
    spent = []
    for call in calls:
        began = time.perf_counter()
        call()
        spent.append(1000 * (time.perf_counter() - began))
    return [f"{each:.1f}" for each in np.percentile(spent[1:], [50, 99])]


@contextmanager
def served(task, file, fit):
    """`silo serve` with this table and model. Gives a function that posts a request, or asks for /health."""
    with tempfile.TemporaryDirectory() as folder, LocalFederation(Path(folder)) as federation:
        federation.start_coordinator()
        federation.enrol({"silo": ["--task", task, "--data", file]})
        model = fit.carded(task=task, method="alone", guarantee=None)
        Versions(Home(federation.home("silo") / "silo"), task).promote(model, forgotten=0)
        address = federation.free_address()
        federation.services["silo"] = federation.launch("silo", ["silo", "serve", "--listen", address])
        while "listening" not in federation.log("silo").read_text():
            federation.check()
            time.sleep(0.1)
        connection = http.client.HTTPConnection(address, timeout=120)
        token = Home(federation.home("silo") / "silo").token_path.read_text()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}

        def ask(request=None):
            if request:
                body = json.dumps(request).encode()
                connection.request("POST", get_task(task).endpoint().route, body, headers)
            else:
                connection.request("GET", "/health")
            answer = connection.getresponse()
            text = answer.read()
            assert answer.status == 200, text

        yield ask


def requests_for(task, table):
    if task == "poi":
        return [{"user_id": user} for user in np.resize(table.users, REQUESTS)]
    days = np.datetime64(int(table.day.max()) + 1, "D") + np.arange(28)
    future = [{"date": str(day)} for day in days]
    return [{"series_id": series, "future": future} for series in np.resize(table.series, REQUESTS)]


def rows_for(task, write, folder):
    """One model answers from both tables, since what it was fitted on does not change its speed."""
    reading.write_catalog(folder / "catalog.csv", 10_000)
    public, fit, serving = folder / "catalog.csv" if task == "poi" else None, None, get_task(task).endpoint()
    for rows in 10_000, 5_000_000:
        write(file := folder / f"{task}.csv", rows)
        fit = fit or fedkg.simulate(task, {"silo": file}, public=public, method="alone").fits["silo"]
        table = get_task(task).read(file)
        requests = requests_for(task, table)
        in_python = percentiles(
            partial(serving.answer, fit.model, table, serving.Request.parse(each)) for each in requests
        )
        with served(task, file, fit) as ask:
            over_http, floor = percentiles(partial(ask, each) for each in requests), percentiles([ask] * 100)
        yield [serving.route, f"{rows:,}", *over_http, *in_python, floor[0]]


def main():
    writers = {"poi": partial(reading.write_check_ins, places=10_000), "sales": reading.write_sales}
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for task, write in writers.items() for row in rows_for(task, write, Path(folder))]
    print_table(["request", "the silo's rows", "HTTP p50", "p99", "Python p50", "p99", "floor"], rows)


if __name__ == "__main__":
    main()
