"""What `fedkg demo` does, from a data folder to the closing table."""

import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedkg.engine.spec import JobRequest
from fedkg.errors import InputError
from fedkg.service.settings import toml_value
from fedkg.storage.files import replacing
from fedkg.tables.options import ReadOptions
from fedkg.task.base import Task
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.gain import Gain
from fedkg.task.query import QueryTask
from fedkg.task.registry import get_task, load
from fedkg_cli.admin.connection import connect
from fedkg_cli.admin.jobs import follow
from fedkg_cli.display import note
from fedkg_cli.federation import COORDINATOR, LocalFederation
from fedkg_cli.forking import ForkingFederation, fork_server
from fedkg_cli.options import as_flags
from fedkg_cli.outcome import print_outcome, write_synthetic_data
from fedkg_silo.gains import measured
from fedkg_silo.home import Home
from fedkg_silo.versions import Versions


def run_demo(
    task_name: str, data: Path | None, out: Path, options: ReadOptions, choices: dict[str, Any]
) -> None:
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    task, synthetic = get_task(task_name), data is None
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fedkg-demo-") as scratch:
        if data is None:
            data, choices["settings"] = write_synthetic_data(task, out, choices["settings"])
        files = silo_files(data)
        if len(files) < 2:
            raise InputError(f"a federation needs at least two silos, and {data / 'silos'} holds one")
        threads = max(1, (os.cpu_count() or 1) // len(files))
        with (
            fork_server(task.slow_imports, threads=threads),
            ForkingFederation(Path(scratch), threads=threads) as federation,
        ):
            public = public_file(task, data)
            own = task.beside_public(public, options) if public else options
            tables = {name: task.read(path, own) for name, path in files.items()}
            task.check_simulated(list(tables.values()), choices["settings"])
            settings = task.suggest_settings(tables.values(), choices["settings"])
            request = JobRequest.parse(choices | {"task": task.name, "settings": settings}, "the job")
            request.task_settings()
            sources = {
                name: ["--data", path, *as_flags(own.without_unused(tables[name].options))]
                for name, path in files.items()
            }
            federation.start_coordinator()
            _train(federation, request, sources, public, options)
            gains = _collect_models(federation, task, out)
        _conclude(federation, task, tables, gains, out, synthetic=synthetic)


def _train(
    federation: LocalFederation,
    request: JobRequest,
    files: Mapping[str, Sequence[object]],
    public: Path | None,
    options: ReadOptions,
) -> None:
    least = min(len(files), 3)
    policy = {
        "epsilon_per_job": request.epsilon,
        "epsilon_total": max(request.epsilon, 8),
        "least_cohort": least,
    }
    joining = ["--task", request.task, *(f"--policy={k}={v}" for k, v in policy.items())]
    note(f"Enrolling {len(files)} silos under a new certificate authority at {federation.address}")
    federation.enrol({name: [*flags, *joining] for name, flags in files.items()})
    for name in files:
        federation.start(name)
    federation.run(
        COORDINATOR,
        *("admin", "submit", request.task, "--epsilon", request.epsilon, "--seed", request.seed),
        *("--least-cohort", len(files)),
        *(["--catalog", public, *as_flags(options)] if public else []),
        *(f"--set={name}={toml_value(value)}" for name, value in request.settings.items()),
    )
    with connect(federation.home(COORDINATOR)) as client:
        follow(client, 1, check=federation.check)


def _collect_models(federation: LocalFederation, task: Task, out: Path) -> dict[str, Gain]:
    """Gives each silo's gain."""
    from fedkg_silo import answers  # This loads torch.

    note(
        "Each silo is working out its own figures"
        if isinstance(task, QueryTask)
        else "Each silo is fitting its personal model, and comparing it with fitting alone"
    )
    gains: dict[str, Gain] = {}
    for name in federation.fingerprints:
        home = Home(federation.home(name) / "silo")
        if isinstance(task, QueryTask):
            while not answers.stored(home):
                federation.check()
                time.sleep(0.1)
            answers.with_own_figures(home, None, name).models[name].save(out / "models" / name)
            continue
        versions = Versions(home, task.name)
        while not (versions.dataset.measured_job and (model := versions.in_use())):
            federation.check()
            time.sleep(0.1)
        with replacing(out / "models" / name) as draft:
            shutil.copytree(model, draft)
        if found := measured(versions.dataset):
            gains[name] = found[-1].gain
    return gains


def _conclude(
    federation: LocalFederation,
    task: Task,
    tables: Mapping[str, Any],
    gains: Mapping[str, Gain],
    out: Path,
    *,
    synthetic: bool,
) -> None:
    # These load torch, which would only hold up the start.
    from fedkg.reports.page import write_report
    from fedkg_coordinator.blobs import Blobs
    from fedkg_coordinator.home import Home as CoordinatorHome
    from fedkg_coordinator.jobs import Jobs
    from fedkg_coordinator.views import released_run

    hub = CoordinatorHome(federation.home(COORDINATOR) / "coordinator")
    jobs, folders = Jobs(hub, Blobs(hub.database)), {name: out / "models" / name for name in tables}
    run = replace(
        released_run(jobs, jobs.get(1)),
        tables=tables,
        models={name: load(folder) for name, folder in folders.items()},
        gains=gains,
        synthetic=synthetic,
    )
    write_report(out / "report.html", run)
    if answer := run.answer_path(out):
        run.answer.to_csv(answer)
    first = next(iter(tables))
    print_outcome(run, out, task.sample_sections(tables[first], run.models[first]))
