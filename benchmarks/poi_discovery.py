"""Discovery on real check-ins: how often a user's next new place is among ten new places offered.

Every user is kept, with their latest 256 check-ins. The test is the last tenth, and at least one, of each
user who has two. Acc@1 is over all test check-ins, revisits included. The method `synthetic` trains on the
private generator's check-ins alone. Runs are kept in --cache, so an interrupted benchmark goes on.

`nyc_getnext` follows the published New York tables instead: models learn from the training part, and a
request is the last check-in of a test trajectory whose user and place occur in that part. Prints Markdown.
"""

import argparse
import json
import os
import sys
from collections import deque
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
from scipy.cluster.vq import kmeans2
from timing import print_table

from fedkg.engine.planning import plan_job
from fedkg.simulation import private_steps
from fedkg.task.base import Experiment
from fedkg.task.baselines import DEFAULT_BASELINES
from fedkg.task.registry import get_task
from fedkg.tasks.poi.common.places import position_km
from fedkg.tasks.poi.personal import synthesis
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter

TASK = get_task("poi")
DEALING = {"petaling_jaya": ("uneven", 20), "north_america": ("region", 20), "nyc": ("region", 10)}
GETNEXT = "nyc_getnext"
SMALL_SILO, SHORT_HISTORY, AWAY_KM, MIN_REQUESTS = 0.03, 5, 100, 200


@dataclass(frozen=True)
class Run:
    data: str
    method: str = "private"
    without: str = ""
    seed: int = 0

    @property
    def name(self):
        return "-".join(str(value) for value in astuple(self) if value != "")


@dataclass(frozen=True)
class Federation:
    catalog: pd.DataFrame
    silos: dict
    training: dict
    test: dict
    """For each silo, the rows that are asked for."""


def dealt(rows, by, silos):
    """Each user's silo: by home, as local apps would have them, or at random in sizes 1, 1/2, 1/3, ..."""
    homes = rows[["latitude", "longitude"]].astype(float).groupby(rows.user_id, sort=False).median()
    if by == "region":
        return pd.Series(kmeans2(homes.to_numpy(), silos, iter=50, minit="points", seed=0)[1], homes.index)
    shares = 1 / np.arange(1, silos + 1)
    return pd.Series(np.random.default_rng(0).choice(silos, len(homes), p=shares / shares.sum()), homes.index)


@cache
def federation_of(name):
    if "FEDKG_DATA" not in os.environ:
        sys.exit("skipped: FEDKG_DATA is not set")
    rows = pd.read_csv(Path(os.environ["FEDKG_DATA"], "poi", f"{name}.csv.gz"), dtype=str)
    if name == GETNEXT:
        trains = rows.part == "train"
        listed, silo = rows[trains], dealt(rows[trains], "region", 10)
        asked = (rows.part == "test") & ~rows.duplicated(["part", "trajectory"], keep="last")
        asked &= rows.poi_id.isin(listed.poi_id)
    else:
        rows = rows[~rows.latitude.astype(float).isin([0, -1])].drop_duplicates(["user_id", "timestamp"])
        rows = rows.assign(order=pd.factorize(rows.user_id)[0]).sort_values(["order", "timestamp"])
        listed = rows = rows.groupby("order").tail(256)
        length, before = rows.groupby("order").poi_id.transform("size"), rows.groupby("order").cumcount()
        trains = before < (length - (length // 10).clip(lower=1)).clip(lower=1)
        asked, silo = ~trains, dealt(rows, *DEALING[name])
    public = [column for column in ("poi_id", "latitude", "longitude", "category") if column in rows]
    columns = [*public, *(column for column in ("user_id", "timestamp", "tz_offset_min") if column in rows)]
    silos, training, test = {}, {}, {}
    for label, own in rows.groupby(rows.user_id.map(silo)):
        silos[label], training[label] = (TASK.read(each[columns]) for each in (own, own[trains[own.index]]))
        test[label] = rows_among(silos[label], own[asked[own.index]][columns])
    catalog = listed.drop_duplicates("poi_id", keep="last").sort_values("poi_id")[public]
    return Federation(catalog, silos, training, test)


def rows_among(table, frame):
    """The table's rows that the frame has too."""
    if frame.empty:
        return np.zeros(0, int)
    whole, part = (
        pd.MultiIndex.from_arrays([each.users[each.user], each.time, each.place_ids[each.place]])
        for each in (table, TASK.read(frame))
    )
    return np.flatnonzero(whole.isin(part))


def shared_track(run, folder):
    """The job, and its last state."""
    federation, settings = federation_of(run.data), {run.without: False} if run.without else {}
    tables = list(federation.training.values())
    job = plan_job(TASK, tables, federation.catalog, settings=settings, epsilon=4, seed=run.seed)
    file = folder / f"{replace(run, method='private').name}.safetensors"
    if run.method in DEFAULT_BASELINES:
        return job, None
    if not file.exists():
        ((_, snapshot, _),) = deque(private_steps(job, tables), maxlen=1)
        safetensors.torch.save_file(
            {name: each.clone() for name, each in snapshot.for_silos.state.items()}, file
        )
    return job, safetensors.torch.load_file(file)


def models_of(run, folder):
    tables, (job, state) = federation_of(run.data).training, shared_track(run, folder)
    if run.method == "private":
        return {name: TASK.fit(table, job.context, state, None).model for name, table in tables.items()}
    if run.method == "synthetic":
        users = sum(len(table.users) for table in tables.values())
        table = synthesis.synthesize(synthesis.generator_state(state), job.context.public, users, run.seed)
        return dict.fromkeys(tables, TASK.fit(table, job.context, None, None).model)
    fits = DEFAULT_BASELINES[run.method](Experiment(TASK, job.context, tables, train_shared=None))
    return {name: fit.model for name, fit in fits.items()}


def slices(table, rows, users):
    first, points = table.starts[table.user[rows]], position_km(table.latitude, table.longitude)
    homes = [np.median(points[begin:row], axis=0) for begin, row in zip(first, rows, strict=True)]
    return {
        "new places": np.ones(len(rows), bool),
        "small silos": np.full(len(rows), len(table.users) < SMALL_SILO * users),
        "travellers": np.linalg.norm(points[rows - 1] - np.reshape(homes, (-1, 3)), axis=1) > AWAY_KM,
        "short histories": rows - first < SHORT_HISTORY,
    }


def hits_of(data, models):
    """By column: whether each request was a hit."""
    federation, hits = federation_of(data), {}
    users = sum(len(table.users) for table in federation.silos.values())
    for name, table in federation.silos.items():
        rows = federation.test[name]
        ranks, new = models[name].ranks(table, rows), rows[table.first_visits[rows]]
        if data == GETNEXT:
            found = {f"Acc@{k}": ranks <= k for k in (1, 5, 10)}
        else:
            discovered = models[name].ranks(table, new, CandidateFilter(new_only=True)) <= 10
            found = {title: discovered[chosen] for title, chosen in slices(table, new, users).items()}
            found["all, Acc@1"] = ranks == 1
        for title, each in found.items():
            hits.setdefault(title, []).extend(each.tolist())
    return {title: np.array(each, float) for title, each in hits.items() if len(each) >= MIN_REQUESTS}


def measure(run, folder):
    """By column: the accuracy, and how many requests it rests on."""
    return {
        title: [each.mean(), len(each)] for title, each in hits_of(run.data, models_of(run, folder)).items()
    }


def summary(values):
    return f"{np.mean(values):.3f}" + (f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=[*DEALING, GETNEXT])
    parser.add_argument("--cache", type=Path, required=True, help="a folder for each run's figures")
    parser.add_argument("--methods", nargs="*", default=["alone", "private", "pooled"], help="or synthetic")
    parser.add_argument("--without", nargs="*", default=[], choices=["stgan", "gkd"])
    parser.add_argument("--runs", type=int, default=1)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    for data in arguments.data:
        kinds = [Run(data, method) for method in arguments.methods]
        rows = []
        for kind in kinds + [Run(data, without=each) for each in arguments.without]:
            results = []
            for run in (replace(kind, seed=seed) for seed in range(arguments.runs)):
                if not (file := arguments.cache / f"{run.name}.json").exists():
                    print(run.name, file=sys.stderr, flush=True)
                    file.write_text(json.dumps(measure(run, arguments.cache)))
                results.append(json.loads(file.read_text()))
            title = f"without {kind.without}" if kind.without else kind.method
            rows.append([title, *(summary([each[column][0] for each in results]) for column in results[0])])
        print_table([data, *results[0]], [["requests", *(f"{n:,}" for _, n in results[0].values())], *rows])


if __name__ == "__main__":
    main()
