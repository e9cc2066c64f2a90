"""Checks the gain that a silo reports. Prints Markdown.

    python benchmarks/gain.py noise poi|sales|tabular [--runs 100]
    python benchmarks/gain.py places|walmart|walmart-newcomers|readmission|adult

`noise` gives a small synthetic silo a shared model of noise, and counts the runs that report any gain.
The others train on real data in FEDKG_DATA, and set each silo's reported gain beside its gain on test rows
that the job never read. They also time the measurement against the silo's own fit.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import torch
from timing import print_table

import sales
import tabular
from fedkg.engine.planning import plan_job
from fedkg.simulation import private_steps
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.gain import over_silos
from fedkg.task.jackknife import measure_gain
from fedkg.task.registry import get_task
from fedkg.task.tabular.personal.metrics import auc
from fedkg.task.trial import Joined
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg.tasks.sales.personal.metrics import wape

SILOS = 20
# The share of the smallest synthetic silo's units that each run draws.
NOISE_SHARES = {"poi": 0.5, "sales": 0.5, "tabular": 0.9}


def trained(task, tables, public, settings):
    job = plan_job(task, tables, public, settings=settings)
    *_, (_, snapshot, _) = private_steps(job, tables)
    return job.context, snapshot.for_silos.state


def noise(name, runs):
    """Each tensor of a trained state is shuffled, so the noise has the scale of a real model."""
    task, gains = get_task(name), []
    with tempfile.TemporaryDirectory() as folder:
        settings = task.write_demo_data(Path(folder)) | ({"stgan": False} if name == "poi" else {})
        tables = [task.read(file) for file in silo_files(Path(folder)).values()]
        context, state = trained(task, tables, public_file(task, Path(folder)), settings)
    smallest = min(tables, key=len)
    for seed in range(runs):
        rng, seeded = np.random.default_rng(seed), replace(context, seed=seed)
        left_out = {unit for unit in task.unit_spans(smallest).ids if rng.random() > NOISE_SHARES[name]}
        table = task.without(smallest, left_out.__contains__)
        shuffled = {
            key: each
            if "edges" in key
            else each.flatten()[torch.from_numpy(rng.permutation(each.numel()))].view_as(each)
            for key, each in state.items()
        }
        model = task.fit(table, seeded, shuffled, None).model
        gains.append(measure_gain(task, table, Joined(seeded, shuffled, model, took_part=False)))
    wholes = [gain.parts[0] for gain in gains if gain.parts]
    harm, mean = sum(each.verdict == "worse" for each in wholes), np.mean([each.gain for each in wholes])
    row = [name, runs, len(wholes), sum(gain.shows_a_gain for gain in gains), harm, float(mean)]
    print_table(["task", "runs", "measured", "report a gain", "report harm", "mean gain"], [row])


def places(folder):
    """Uneven silos, of which the small are scored on the new places in each user's last tenth."""
    task, file = get_task("poi"), folder / "poi/petaling_jaya.csv.gz"
    whole = task.read(file)
    whole = whole.select(np.isfinite(whole.latitude))
    whole = whole.select((np.diff(whole.time, prepend=-1) != 0) | (np.diff(whole.user, prepend=-1) != 0))
    whole = whole.select(whole.starts[1:][whole.user] - np.arange(len(whole)) <= 256)
    shares = 1 / np.arange(1, SILOS + 1)
    silo = np.random.default_rng(0).choice(SILOS, len(whole.users), p=shares / shares.sum())
    columns = whole.columns()
    catalog = pandas.DataFrame(
        {c: columns[c] for c in ("poi_id", "latitude", "longitude", "category") if c in columns}
    )
    tables, scorers = [], {}
    for at in range(SILOS):
        table = whole.select(silo[whole.user] == at).compact()
        lengths = np.diff(table.starts)
        test = (
            np.arange(len(table)) >= (table.starts[1:] - np.maximum(lengths // 10, lengths > 1))[table.user]
        )
        first = np.unique(
            table.user.astype(np.int64) * len(table.place_ids) + table.place, return_index=True
        )[1]
        tables.append(table.select(~test).compact())

        def score(model, table=table, rows=np.sort(first[test[first]])):  # noqa: B008
            return np.mean(model.ranks(table, rows, CandidateFilter(new_only=True)) <= 10)

        if len(table.users) < 0.03 * len(whole.users):
            scorers[at] = score
    return task, tables, catalog.drop_duplicates("poi_id", keep="last"), {}, scorers, "new places"


def table_of(name):
    def case(folder):
        frames, test, settings = tabular.dealt(folder / f"tabular/{name}.csv.gz", SILOS, validation=True)
        task, positive = get_task("tabular"), (test["label"] == "1").to_numpy()
        scorers = dict.fromkeys(range(SILOS), lambda model: auc(model.predict(test).prediction, positive))
        return task, [task.read(frame) for frame in frames.values()], None, settings, scorers, "all rows"

    return case


def sales_of(name):
    def case(folder):
        """The test is the month after the job's rows, as the trial is the last month of those."""
        task, spec = get_task("sales"), sales.CASES[name]
        silos, scored, [origin] = sales.load(spec, folder / "sales")
        tables, scorers = [], {}
        for at, (silo, rows) in enumerate(silos.items()):
            history, later = rows[rows.date < origin], sales.scored_rows(rows, origin)
            future = later[later.date.between(origin, origin + pandas.Timedelta(days=27))]
            tables.append(task.read(history))

            def score(model, history=history, future=future):
                return -wape(future.sales.to_numpy(), model.forecast(history, future).forecast)

            if silo in scored:
                scorers[at] = score
        return (
            task,
            tables,
            None,
            {"horizon": spec.horizon, "known_ahead": spec.shared},
            scorers,
            "all series",
        )

    return case


def against_test_rows(task, tables, public, settings, scorers, part_name):
    context, state = trained(task, tables, public, settings)
    rows, gains, fitting, measuring = [], [], 0.0, 0.0
    for at, score in scorers.items():
        began = time.process_time()
        model = task.fit(tables[at], context, state, None).model
        fitted = time.process_time()
        gains.append(measure_gain(task, tables[at], Joined(context, state, model)))
        fitting, measuring = fitting + fitted - began, measuring + time.process_time() - fitted
        on_test = float(score(model) - score(task.fit(tables[at], context, None, None).model))
        rows += [[at, p.rows, p.gain, *p.interval, on_test] for p in gains[-1].parts if p.name == part_name]
    [mean] = (part for part in over_silos(gains).parts if part.name == part_name)
    on_test = float(np.average([row[-1] for row in rows], weights=[row[1] for row in rows]))
    covered = sum(low <= found <= high for *_, low, high, found in rows)
    columns = ["silo", "rows", "reported gain", "low", "high", "gain on test rows"]
    print_table(columns, [*rows, ["mean", mean.rows, mean.gain, *mean.interval, on_test]])
    print(f"{covered} of {len(rows)} intervals hold the test's gain.")
    print(f"CPU seconds: {fitting:.1f} to fit, and {measuring:.1f} to measure.")


CASES = {"places": places} | {name: table_of(name) for name in ("readmission", "adult")}
CASES |= {name: sales_of(name) for name in ("walmart", "walmart-newcomers")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["noise", *CASES])
    parser.add_argument("task", nargs="?", choices=list(NOISE_SHARES), default="tabular")
    parser.add_argument("--runs", type=int, default=100)
    args = parser.parse_args()
    if args.case == "noise":
        noise(args.task, args.runs)
    else:
        against_test_rows(*CASES[args.case](Path(os.environ["FEDKG_DATA"])))


if __name__ == "__main__":
    main()
