"""Next-place accuracy on real check-ins: by method, by epsilon, and for newcomers.

Each run's figures are kept as JSON in --cache, so an interrupted benchmark goes on where it stopped.
Prints Markdown. `poi_protocol.py` says how the data are prepared and scored.
"""

import argparse
import json
import sys
import time
from collections import deque
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import poi_protocol as protocol
import poi_tables

from fedkg.engine.planning import plan_job
from fedkg.simulation import private_steps
from fedkg.task.base import Experiment
from fedkg.task.baselines import DEFAULT_BASELINES
from fedkg.task.context import Context
from fedkg.task.registry import get_task
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal import evaluation, fitting

GROUP = 10
NEWCOMER_GROUPS = {"nyc": 27, "north_america": 50, "petaling_jaya": 45}


@dataclass(frozen=True)
class Run:
    data: str
    method: str = "private"
    seed: int = 0
    epsilon: float = 4
    case: str = "silos"

    @property
    def name(self):
        return "-".join(str(value) for value in asdict(self).values())


def runs(names, seeds):
    """The most telling first."""
    kinds = [
        *({"method": method} for method in ("alone", "pooled", "private")),
        *({"case": "newcomers", "method": method} for method in ("alone", "private")),
    ]
    yield from (Run(name, **kind) for name in names for kind in kinds)
    for seed in range(1, seeds):
        yield from (Run(name, method, seed) for name in names for method in ("alone", "pooled", "private"))
    yield from (Run(name, case="own-ids") for name in names if name == "nyc")
    later = [
        {"epsilon": 1},
        *({"case": "one-date", "method": method} for method in ("alone", "private")),
        {"epsilon": 2},
        {"epsilon": 8},
    ]
    yield from (Run(name, **kind) for kind in later for name in names)


federation_of = cache(protocol.federation)


def of_users(table, users):
    return table.select(np.isin(table.users, users)[table.user]).compact()


def arrange(name, case):
    """The tables that the job trains on, and the silos to score, each with a mask of its test rows."""
    silos = federation_of(name).silos
    if case == "own-ids":
        silos = {n: replace(t, place_ids=f"{n}/" + t.place_ids) for n, t in silos.items()}
    everyone = CheckIns.concatenate(silos.values())
    if case == "one-date":
        date = np.sort(everyone.time)[len(everyone) * 9 // 10]
        silos = {n: of_users(t, t.users[t.time[t.starts[:-1]] < date]) for n, t in silos.items()}
        scored = {n: (t, t.time >= date) for n, t in silos.items()}
    else:
        scored = {n: (t, protocol.is_test(t)) for n, t in silos.items()}
    members = [table.select(~test).compact() for table, test in scored.values()]
    if case == "newcomers":
        late = np.random.default_rng(0).permutation(everyone.users)[: GROUP * NEWCOMER_GROUPS[name]]
        members = [of_users(table, np.setdiff1d(table.users, late)) for table in members]
        groups = (of_users(everyone, users) for users in late.reshape(-1, GROUP))
        scored = {f"group-{i}": (table, protocol.is_test(table)) for i, table in enumerate(groups)}
    return members, scored


def shared_state(run):
    catalog, members = federation_of(run.data).catalog, arrange(run.data, run.case)[0]
    public = pd.DataFrame(catalog.columns())
    job = plan_job(get_task("poi"), members, public, settings={}, epsilon=run.epsilon, seed=run.seed)
    ((_, snapshot, _),) = deque(private_steps(job, members), maxlen=1)
    return snapshot.for_silos.state


def measure(run):
    scored = arrange(run.data, run.case)[1]
    tables = {name: table.select(~test).compact() for name, (table, test) in scored.items()}
    context = Context(settings=PlaceSettings(), public=federation_of(run.data).catalog, seed=run.seed)
    began = time.process_time()
    if run.method == "private":
        state = shared_state(run)
        fits = {name: fitting.fit(table, context, state, None) for name, table in tables.items()}
    else:
        fits = DEFAULT_BASELINES[run.method](Experiment(get_task("poi"), context, tables, train_shared=None))
    seconds = time.process_time() - began
    ranks = {name: protocol.ranks(fits[name].model, table, test) for name, (table, test) in scored.items()}
    parts = evaluation.score(*map(np.concatenate, zip(*ranks.values(), strict=True)))
    return {
        **{part: asdict(accuracy) for part, accuracy in parts.items()},
        "by_silo": {name: evaluation.score(*each)["all"].ndcg10 for name, each in ranks.items()},
        "cpu_seconds": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=protocol.DATA_SETS)
    parser.add_argument("--cache", type=Path, required=True, help="a folder for each run's figures")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-runs", action="store_true", help="only print what the cache holds")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    results = []
    for run in runs(arguments.data, arguments.seeds):
        file = arguments.cache / f"{run.name}.json"
        if not file.exists() and not arguments.no_runs:
            print(run.name, file=sys.stderr, flush=True)
            file.write_text(json.dumps(measure(run)))
        if file.exists():
            results.append(asdict(run) | json.loads(file.read_text()))
    poi_tables.report(poi_tables.Results(results), arguments.data)


if __name__ == "__main__":
    main()
