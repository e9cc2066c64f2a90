"""`fedkg demo tabular` beside Flower with Opacus: AUC, and the time of real processes. Prints Markdown.

The table has unit_id, label and part (train or test), with one row a unit. Units are dealt into silos with
sizes in proportion to 1, 1/2, 1/3 and so on, and every model predicts the whole test part.

Flower is given for free, in both time and privacy: the columns' exact means and deviations, its noise
multipliers, and its learning rate, tuned on validation rows. It runs without TLS or secure aggregation.
"""

import argparse
import csv
import gzip
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from processes import descendants
from scipy.stats import rankdata
from timing import print_table

import fedkg
from fedkg.service.settings import toml_value
from fedkg.tables.write import write_csv

APP = Path(__file__).with_name("flower_app")
EPSILON, DELTA = 4.0, 1e-6
TIMEOUT_S = 3600


def auc(labels, scores):
    ones = labels.sum()
    return float(
        (rankdata(scores)[labels == 1].sum() - ones * (ones + 1) / 2) / (ones * (len(labels) - ones))
    )


def encoded(name, cells, training):
    """The column's declaration for fedkg, and its inputs for Flower."""
    values = sorted(set(cells) - {""})
    try:
        numbers = np.where(cells == "", "nan", cells).astype(float)
    except ValueError:
        return {"name": name, "kind": "text", "values": list(map(str, values))}, cells[:, None] == values
    scaled = np.nan_to_num((numbers - np.nanmean(numbers[training])) / np.nanstd(numbers[training]))
    return {"name": name, "kind": "number", "low": np.nanmin(numbers), "high": np.nanmax(numbers)}, scaled[
        :, None
    ]


def write_silos(file, work, silos):
    """The same rows for both. Gives the test part's labels, and the number of Flower's inputs."""
    with gzip.open(file, "rt", newline="") as text:
        header, *rows = csv.reader(text)
    table = dict(zip(header, np.array(rows).T, strict=True))
    if len(set(table["unit_id"])) < len(rows):
        sys.exit("Opacus protects rows, so the table must have one row a unit")
    training, labels = table.pop("part") == "train", table["label"].astype(np.float32)
    shared, inputs = zip(
        *(encoded(n, table[n], training) for n in table if n not in ("unit_id", "label")), strict=True
    )
    x, shares = np.hstack(inputs).astype(np.float32), 1 / np.arange(1, silos + 1)
    silo_of = np.random.default_rng(0).choice(silos, len(rows), p=shares / shares.sum())
    (work / "data/silos").mkdir(parents=True)
    for silo in range(silos):
        own = training & (silo_of == silo)
        write_csv({name: cells[own] for name, cells in table.items()}, work / f"data/silos/silo-{silo}.csv")
        np.savez(work / f"silo-{silo}.npz", x=x[own], y=labels[own])
    write_csv({name: cells[~training] for name, cells in table.items()}, work / "test.csv")
    np.save(work / "test.npy", x[~training])
    (work / "job.toml").write_text(f'target = "label"\nshared = {toml_value(shared)}\n')
    return labels[~training], x.shape[1]


class Processes:
    def __init__(self, work, flower):
        self.work, self.bin, self.started = work, Path(flower).absolute().parent, []
        self.environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_HOME": str(work / "flwr"),
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
        }

    def start(self, *words, **environment):
        with (self.work / "log").open("a") as log:
            options = {"stdout": log, "stderr": log, "env": self.environment | environment}
            self.started.append(subprocess.Popen(list(map(str, words)), **options))
        return self.started[-1]

    def run(self, *words):
        if self.start(*words).wait(TIMEOUT_S):
            sys.exit((self.work / "log").read_text()[-5000:])

    def serve(self, port, *words):
        server = self.start(*words)
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return server
            time.sleep(0.05)
        sys.exit((self.work / "log").read_text()[-5000:])

    def timed(self, work):
        """Wall and CPU seconds, from the first process's start until the model is there."""
        began, before = time.monotonic(), self._cpu_s()
        try:
            work(self)
            return time.monotonic() - began, self._cpu_s() - before
        finally:
            # Flower's services start others, which would outlive them.
            for pid in descendants():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            while self.started:
                self.started.pop().wait()

    def _cpu_s(self):
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        return ended.ru_utime + ended.ru_stime + sum(descendants().values())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_fedkg(processes):
    work = processes.work
    options = "--data", work / "data", "--out", work / "fedkg", "--settings", work / "job.toml"
    processes.run(sys.executable, "-m", "fedkg_cli", "demo", "tabular", "--epsilon", EPSILON, *options)


def run_start_server(processes):
    """Flower's deprecated runtime, and its quickest: each client is one process for the whole job."""
    work, port, program = processes.work, free_port(), (processes.bin / "python", APP / "dp_sgd.py")
    server = processes.serve(port, *program, "server", work, f"127.0.0.1:{port}")
    for silo in range(len(list(work.glob("silo-*.npz")))):
        processes.start(*program, "client", work, f"127.0.0.1:{port}", silo)
    server.wait(TIMEOUT_S)


def run_superlink(processes):
    """Flower's deployment runtime. A SuperNode starts a new process for each round."""
    work, port = processes.work, free_port()
    (work / "flwr").mkdir(exist_ok=True)
    connection = (
        f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    (work / "flwr/config.toml").write_text(connection)
    processes.serve(
        port, processes.bin / "flower-superlink", "--insecure", "--host=127.0.0.1", f"--port={port}"
    )
    for silo in range(len(list(work.glob("silo-*.npz")))):
        own = "--host=127.0.0.1", f"--port={free_port()}", f"--node-config=silo={silo}"
        node = processes.bin / "flower-supernode", "--insecure", f"--superlink=127.0.0.1:{port}"
        processes.start(*node, *own, FLWR_HOME=str(work / f"flwr-{silo}"))
    processes.run(processes.bin / "flwr", "run", APP, "own", "--stream", f'--run-config=work="{work}"')


RUNTIMES = {"start_server": run_start_server, "SuperLink": run_superlink}


def tune(processes, plan):
    (file := processes.work / "plan.json").write_text(json.dumps(plan))
    processes.run(processes.bin / "python", APP / "dp_sgd.py", "tune", processes.work)
    tuning = np.load(processes.work / "tuning.npz")
    scores = {
        rate: auc(tuning["labels"], each) for rate, each in zip(plan["rates"], tuning["scores"], strict=True)
    }
    print(f"Flower's validation AUC by learning rate: {scores}", file=sys.stderr)
    file.write_text(
        json.dumps(plan | {"rate": max(scores, key=scores.get), "noise": tuning["noise"].tolist()})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a .csv.gz file")
    parser.add_argument("--flower", metavar="PYTHON", required=True, help="has flwr 1.42, torch and opacus")
    parser.add_argument("--silos", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=10, help="Flower's, of one local epoch each")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.5, 1, 2, 4, 8])
    parser.add_argument("--runtimes", nargs="*", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--runs", type=int, default=1)
    given, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        processes = Processes(work := Path(scratch), given.flower)
        labels, inputs = write_silos(given.data, work, given.silos)
        plan = {name: getattr(given, name) for name in ("silos", "rounds", "rates")}
        if given.runtimes:
            tune(processes, plan | {"inputs": inputs, "epsilon": EPSILON, "delta": DELTA})
        for _ in range(given.runs):
            times, models = processes.timed(run_fedkg), map(fedkg.load, work.glob("fedkg/models/*"))
            aucs = [auc(labels, model.predict(work / "test.csv").prediction) for model in models]
            results.setdefault("fedkg demo tabular", []).append((np.mean(aucs), *times))
            for runtime in given.runtimes:
                (file := work / "predictions.npy").unlink(missing_ok=True)
                times = processes.timed(RUNTIMES[runtime])
                if not file.exists():
                    sys.exit((work / "log").read_text()[-5000:])
                results.setdefault(f"Flower, {runtime}", []).append((auc(labels, np.load(file)), *times))
    means = {name: np.mean(runs, 0) for name, runs in results.items()}
    rows = [[name, f"{score:.4f}", f"{wall:.0f}", f"{cpu:.0f}"] for name, (score, wall, cpu) in means.items()]
    print_table(["", "AUC", "wall, s", "CPU, s"], rows)


if __name__ == "__main__":
    main()
