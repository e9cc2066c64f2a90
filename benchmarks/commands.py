"""Seconds for each command that does not train, beside the Python API and beside its libraries' imports.

A command is a new process. The API's call is made in this one, whose imports are done, and loads the model.
"""

import argparse
import compileall
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import duckdb
from timing import print_table, side_by_side

import fedkg
import fedkg_cli
import fedkg_coordinator
import fedkg_crypto
import fedkg_proto
import fedkg_silo
from fedkg.task import split as splitter
from fedkg.task.data_folder import silo_files
from fedkg.task.registry import get_task
from fedkg_cli.federation import COORDINATOR, LocalFederation
from fedkg_silo.budget import budgets
from fedkg_silo.home import Home
from fedkg_silo.ledger import RELEASE
from fedkg_silo.versions import Versions

NETWORK, TABLES = "grpc, typer, pydantic", "pyarrow.compute, numpy, typer, pydantic"
TORCH, STATE = f"torch, scipy.spatial, {TABLES}", "sqlite3, typer, pydantic"
SIZES = {
    "small": {"rows": 1000, "asked": 10, "users": 10, "jobs": 1},
    "large": {"rows": 200_000, "asked": 200, "users": 1000, "jobs": 100},
}


def python(*words):
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def command(*words):
    return partial(python, "-m", "fedkg_cli", *words)


def cpu_seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def compare(cases, repeats, clock):
    """A case is its name, the command, the API's call or None, and the libraries that it needs."""
    floors = {libraries: partial(python, "-c", f"import {libraries}") for *_, libraries in cases}
    rivals = [*floors.values(), *dict.fromkeys(work for _, *works, _ in cases for work in works if work)]
    took = dict(zip(rivals, side_by_side(*rivals, repeats=repeats, clock=clock), strict=True))
    rows = []
    for name, run, call, libraries in cases:
        floor = took[floors[libraries]]
        ratio = f"{took[run] / (floor + took.get(call, 0)):.2f}x"
        rows.append([name, took[run], took.get(call, "-"), floor, ratio, libraries])
    print_table(["command", "s", "API s", "imports s", "over API + imports", "imports"], rows)


def train(task, folder, settings):
    """A short job on the demo's data. Gives a silo's name, and the run."""
    run = fedkg.simulate(task, folder / "data", folder, settings=settings | {"rounds": 1, "steps": 1})
    return min(run.models), run


def save(query, file):
    duckdb.sql(query).write_csv(str(file))
    return file


def repeated(source, unit, rows, file):
    """The table's units again and again under new ids, up to so many rows."""
    [(length,)] = duckdb.sql(f"select count(*) from '{source}'").fetchall()
    own = f"read_csv('{source}', all_varchar=true) as own, range({rows // length + 1}) as copies(copy)"
    renamed = f"own.* replace ({unit} || '-' || copy as {unit})"
    return save(f"select {renamed} from {own} order by copy, own.{unit} limit {rows}", file)


def table_cases(task, file, size):
    reader, folders = get_task(task), (file.with_suffix(f".{number}") for number in itertools.count())

    def split():
        table = reader.splittable(file, fedkg.ReadOptions())
        splitter.split(table, next(folders), reader.default_split, 2, 0.5, 0)

    return [
        (
            f"`data check {task}`, {size['rows']:,} rows",
            command("data", "check", task, file),
            lambda: reader.describe(reader.read(file)),
            TABLES,
        ),
        (
            f"`split {task}`, {size['rows']:,} rows",
            lambda: command("split", task, file, "--silos", 2, "--out", next(folders))(),
            split,
            TABLES,
        ),
    ]


def poi_cases(folder, silo, size):
    model, rows, users = folder / "models" / silo, size["rows"], size["users"]
    history = repeated(folder / f"data/silos/{silo}.csv", "user_id", rows, folder / f"{rows}.csv")
    requests = save(
        f"select user_id, timestamp from '{history}' order by hash(user_id, timestamp) limit {size['asked']}",
        folder / f"{rows}-requests.csv",
    )

    return [
        *table_cases("poi", history, size),
        (
            f"`recommend`, {size['asked']} requests, {rows:,} rows",
            command("recommend", model, "--history", history, "--requests", requests),
            lambda: fedkg.load(model).recommend(history, requests),
            TABLES,
        ),
        (f"`synthesize`, {users:,} users", command("synthesize", model, "--users", users), None, TORCH),
    ]


def sales_cases(folder, silo, size):
    model, rows = folder / "models" / silo, size["rows"]
    history = repeated(folder / f"data/silos/{silo}.csv", "series_id", rows, folder / f"{rows}.csv")
    future = save(
        f"select * exclude (sales) replace (date + 14 as date) from '{history}'"
        " qualify row_number() over (partition by series_id order by date desc) <= 14",
        folder / f"{rows}-future.csv",
    )
    return [
        *table_cases("sales", history, size),
        (
            f"`forecast`, 14 days of each series, {rows:,} rows",
            command("forecast", model, "--history", history, "--future", future),
            lambda: fedkg.load(model).forecast(history, future),
            TABLES,
        ),
    ]


def silo_cases(home, model, jobs):
    """Gives the silo the records of so many finished jobs, each of 100 releases."""
    silo = Home(home / "silo")
    space = silo.id_space(silo.registry.now().dataset("sales"))
    for number in range(jobs):
        job = number.to_bytes(32)
        silo.ledger.reserve(job, number=number, space=space, colluders=1, cost=0.01)
        with silo.database.transaction():
            for step in range(100):
                silo.journal.append(RELEASE, job=job.hex(), step=step, group=0, cost=0.0001)
        silo.ledger.close(job)
        Versions(silo, "sales").promote(model, forgotten=0)
    after = f"after {jobs} job{'s' * (jobs > 1)}"
    budget, models = (command("silo", name, "--home", home) for name in ("budget", "models"))
    return [
        (f"`silo budget`, {after}", budget, lambda: budgets(Home(home / "silo")), TABLES),
        (f"`silo models`, {after}", models, None, STATE),
    ]


def service_cases(federation, silo, catalog):
    def on(name, line, *more):
        return f"`{line}`", command(*line.split(), *more, "--home", federation.home(name)), None, NETWORK

    def anew(line, *more):
        """It is given a new name or folder each time."""
        places = (federation.folder / f"{line.replace(' ', '-')}-{number}" for number in itertools.count())

        def run():
            place = next(places)
            command(*line.split(), *(str(word).format(path=place, name=place.name) for word in more))()

        return f"`{line}`", run, None, NETWORK

    hub, key = federation.home(COORDINATOR), "--passphrase-file"
    silo_backup, hub_backup = (federation.folder / name for name in ("silo.backup", "hub.backup"))
    return [
        *((f"`{line}`", command(*line.split()), None, NETWORK) for line in ("--help", "task list")),
        *(
            on(COORDINATOR, f"admin {line}")
            for line in ("jobs", "silos", "audit", "schedule", "submit sales")
        ),
        *(
            on(silo, f"silo {line}")
            for line in ("trust", "approve", "models", "audit", "budget --jobs", "budget")
        ),
        on(silo, "silo report --out", federation.folder / "report.html"),
        on(COORDINATOR, "admin submit poi --catalog", catalog),
        on(COORDINATOR, "coordinator status"),
        anew("coordinator init", "--address=127.0.0.1:1", "--home={path}"),
        anew("admin invite", "{name}", "--out={path}", "--home", hub),
        on(silo, "silo backup", silo_backup),
        on(COORDINATOR, "coordinator backup", hub_backup),
        anew("silo restore", silo_backup, key, federation.home(silo) / "backup.key", "--home={path}"),
        anew("coordinator restore", hub_backup, key, hub / "backup.key", "--home={path}"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="count the caller's CPU time, not the wall's")
    parser.add_argument("--no-models", action="store_true", help="only the commands that need no model")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    clock = cpu_seconds if given.cpu else time.perf_counter
    # As pip does for an installed package, and did for the libraries.
    for package in fedkg, fedkg_cli, fedkg_coordinator, fedkg_crypto, fedkg_proto, fedkg_silo:
        compileall.compile_dir(package.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = {task: get_task(task).write_demo_data(folder / task / "data") for task in ("poi", "sales")}
        shop = min(silo_files(folder / "sales/data"))
        with LocalFederation(folder) as federation:
            federation.start_coordinator()
            federation.enrol({name: ["--data", folder / f"sales/data/silos/{shop}.csv"] for name in SIZES})
            compare(service_cases(federation, "small", folder / "poi/data/catalog.csv"), given.repeats, clock)
        if given.no_models:
            return
        (district, _), (_, run) = (train(task, folder / task, settings[task]) for task in ("poi", "sales"))
        cases = [
            [
                *poi_cases(folder / "poi", district, size),
                *sales_cases(folder / "sales", shop, size),
                *silo_cases(federation.home(name), run.models[shop], size["jobs"]),
            ]
            for name, size in SIZES.items()
        ]
        compare([case for pair in zip(*cases, strict=True) for case in pair], given.repeats, clock)


if __name__ == "__main__":
    main()
