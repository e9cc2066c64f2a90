"""Replays a year of real check-ins with a planned job each month, and scores each following month.

Three kinds of silo are compared on the same requests: one that takes part in every job, one that only
refreshes after the first job, and one that trains alone. Each refits monthly on all its check-ins so far.
Results are kept in --cache, so an interrupted replay goes on where it stopped. Prints Markdown.
FEDKG_DATA names the folder that holds poi/<name>.csv.gz.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from fedkg.engine.history import StepRecord
from fedkg.engine.planning import plan_job
from fedkg.engine.snapshot import Part
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.simulation import private_steps
from fedkg.task.registry import get_task, load
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.demo_data import write_demo_data
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg_coordinator.affordability import Allowance
from fedkg_silo.policy import Policy

TASK, POLICY = get_task("poi"), Policy()
SHARES = (0.04, 0.04, 0.23, 0.23, 0.23, 0.23)
"""Of the users, who are dealt at random. The first `SCORED` silos fit models and are scored."""
SCORED = 2
METHODS = ("monthly", "refresh", "alone")
METRICS = {"acc1": "Acc@1, all requests", "new10": "Acc@10, new places"}


def read(name):
    if name == "synthetic":
        with tempfile.TemporaryDirectory() as folder:
            write_demo_data(Path(folder))
            return CheckIns.concatenate(map(TASK.read, sorted(Path(folder).glob("silos/*.csv"))))
    if "FEDKG_DATA" not in os.environ:
        sys.exit("skipped: FEDKG_DATA is not set")
    table = TASK.read(Path(os.environ["FEDKG_DATA"], "poi", f"{name}.csv.gz"))
    table = table.select(np.isfinite(table.latitude))
    return table.select((np.diff(table.time, prepend=-1) != 0) | (np.diff(table.user, prepend=-1) != 0))


def seconds(month):
    return int(month.astype("datetime64[s]").astype(int))


class Replay:
    def __init__(self, name, cache):
        self.cache, self.everyone = cache, read(name).compact()
        self.catalog = pd.DataFrame(self.everyone.columns()).drop_duplicates("poi_id")
        self.silo_of = np.random.default_rng(0).choice(len(SHARES), len(self.everyone.users), p=SHARES)
        ends = np.array([self.everyone.time.min(), self.everyone.time.max()]).astype("datetime64[s]")
        self.months = np.arange(*ends.astype("datetime64[M]") + 1)
        """A job runs as each begins."""
        per_job, per_year, self.cap = (
            cost_of(epsilon, POLICY.delta)
            for epsilon in (POLICY.epsilon_per_job, POLICY.yearly_epsilon, POLICY.epsilon_total)
        )
        allowance = Allowance(per_job=per_job, per_year=per_year, cap=self.cap)
        cost = allowance.largest_cost(list(map(seconds, self.months)), [None] * len(self.months))
        self.epsilon = epsilon_of(cost, POLICY.delta)

    def table(self, silo, month, admitted=True):
        """The silo's check-ins from before the month."""
        users = (self.silo_of == silo) & admitted
        return self.everyone.select(
            users[self.everyone.user] & (self.everyone.time < seconds(month))
        ).compact()

    def job(self, number):
        tables = [self.table(silo, self.months[0]) for silo in range(len(SHARES))]
        return plan_job(TASK, tables, self.catalog, settings={}, epsilon=self.epsilon, seed=number)

    def shared_track(self):
        """Each month's job with its last state, and how many users it admitted. Each starts from the last."""
        spent, earlier = np.zeros(len(self.everyone.users)), None
        arrival = self.everyone.time[self.everyone.starts[:-1]]
        for number, month in enumerate(self.months):
            job = self.job(number)
            cost = job.spec.cost_of(job.spec.steps)
            admitted = (arrival < seconds(month)) & (spent + cost <= self.cap)
            spent += cost * admitted
            steps, weights = self.cache / f"job-{month}.json", self.cache / f"job-{month}.safetensors"
            if not steps.exists():
                tables, history = [self.table(silo, month, admitted) for silo in range(len(SHARES))], []
                for _, snapshot, record in private_steps(job, tables, earlier):  # noqa: B007
                    history.append(asdict(record))
                weights.write_bytes(Part.pack(snapshot.state).data)
                steps.write_text(json.dumps(history))
                log(f"job {month}")
            history = [StepRecord(**record) for record in json.loads(steps.read_text())]
            earlier = job.as_earlier(Part.unpack(weights.read_bytes()).tensors, history)
            yield month, earlier, int(admitted.sum())

    def hits(self, method, silo, month, shared):
        """Refits as `silo refresh` does, with the model in use as teacher, and kept if it is better."""
        file = self.cache / f"{method}-{silo}-{month}.json"
        if not file.exists():
            before = self.cache / f"{method}-{silo}-{month - 1}"
            model = load(before) if before.exists() else None
            state = None if method == "alone" else shared.state
            fit = TASK.fit(self.table(silo, month), shared.context, state, model)
            if fit.promotable:
                model = fit.carded(task="poi", method="private" if state else "alone", guarantee=None)
            model.save(file.with_suffix(""))
            file.write_text(json.dumps(list(score(model, self.table(silo, month + 1), seconds(month)))))
            log(file.stem)
        return pd.DataFrame(json.loads(file.read_text()), columns=["user", "metric", "hit"])


def score(model, table, start):
    """(user, metric, hit) for each check-in from `start` on that follows another by the same user."""
    rows = np.setdiff1d(np.flatnonzero(table.time >= start), table.starts)
    new, users = rows[table.first_visits[rows]], table.users[table.user]
    for metric, asked, k, new_only in (("acc1", rows, 1, False), ("new10", new, 10, True)):
        hits = model.ranks(table, asked, CandidateFilter(new_only=new_only)) <= k
        yield from ((user, metric, hit) for user, hit in zip(users[asked], hits.tolist(), strict=True))


def difference(hits, other):
    """Paired, with a standard error that is clustered by user."""
    gain = hits.monthly.astype(float) - hits[other]
    error = np.sqrt(np.square((gain - gain.mean()).groupby(hits.user).sum()).sum()) / len(hits)
    return f"{gain.mean():+.3f} ± {error:.3f}"


def report(hits, users):
    for metric, title in METRICS.items():
        print(f"\n{title}:\n")
        print(
            "| month | users in the job | requests | monthly | refresh | alone | over refresh | over alone |"
        )
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        chosen = hits[hits.metric == metric]
        for month, some in [*chosen.groupby("month"), ("all", chosen)]:
            cells = [month, f"{users[month]:,}" if month in users else "", f"{len(some):,}"]
            cells += [f"{some[method].mean():.3f}" for method in METHODS]
            print("|", " | ".join([*cells, *(difference(some, other) for other in METHODS[1:])]), "|")


def log(done):
    print(f"{done}: {time.process_time():.0f} CPU seconds so far", file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="petaling_jaya", help="a data set's name, or synthetic")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the jobs, models and scores")
    parser.add_argument("--months", type=int, help="stop after this many of the planned jobs")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    replay, parts, users, first = Replay(arguments.data, arguments.cache), [], {}, None
    print(f"{len(replay.months)} jobs at epsilon {replay.epsilon:.3g}")
    for month, shared, admitted in islice(replay.shared_track(), arguments.months):
        users[str(month)], first = admitted, first or shared
        for silo in range(SCORED):
            each = {m: replay.hits(m, silo, month, first if m == "refresh" else shared) for m in METHODS}
            parts.append(each["alone"].assign(month=str(month), **{m: each[m].hit for m in METHODS}))
    report(pd.concat(parts, ignore_index=True), users)


if __name__ == "__main__":
    main()
