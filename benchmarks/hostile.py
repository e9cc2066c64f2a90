"""Plays a hostile coordinator, on synthetic data. Prints Markdown.

`sums` takes one unit out under generated states, groups, memory limits and threads, in every task's stages.
`factors` does so for large models. `timing` tries to tell from a real silo's answer times whether one user is
present.
"""

import argparse
import copy
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
import torch
from large_models import CLASSES, MODELS, Classify
from scipy.stats import mannwhitneyu
from timing import print_table

from fedkg.engine.independence import Trial
from fedkg.engine.plan import lay_out
from fedkg.engine.planning import plan_job
from fedkg.privacy import population
from fedkg.privacy.batching import draws
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.optimisers import weights_of, with_weights
from fedkg.task.registry import get_task, task_names
from fedkg.task.units import Units
from fedkg.tasks.poi.common.state_keys import ENOUGH_USERS, UNITS
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.shared.stages import stages
from fedkg_crypto.hashing import keyed_hash
from populations import job_of
from stand_ins import StandInCoordinator, set_policy

COLUMNS = ["stage", "cases", "that moved", "largest move, clips", "others' largest move"]
_PLAN = lay_out(stages(PlaceSettings(stgan=False)))
FIRST_GRADIENT_STEP, TIMED_STEPS = next(step.index for step in _PLAN if step.stage.name == "discovery"), 10


def sums(folder, cases):
    rng, stages = np.random.default_rng(0), []
    for task in map(get_task, task_names()):
        settings, data = task.write_demo_data(folder / task.name), folder / task.name
        tables = [task.read(path) for path in silo_files(data).values()]
        jobs = [
            plan_job(task, tables, public_file(task, data), settings=settings, groups=n) for n in (1, 2, 3)
        ]
        units = max(map(jobs[0].units, tables), key=len)
        stages += [(jobs, units, stage) for stage in dict.fromkeys(step.stage for step in jobs[0].spec.steps)]
    rows = []
    for jobs, units, stage in stages:
        effects = []
        for _ in range(-(-cases // len(stages))):
            job, size = jobs[rng.integers(len(jobs))], 200 if rng.random() < 0.02 else rng.integers(2, 10)
            some = units.take(rng.permutation(len(units))[:size].tolist())
            effects.append(Trial.draw(job, stage, job.start().for_silos.state, rng).effect(some, [1]))
        rows.append(summary(stage.name, effects))
    print_table(COLUMNS, rows)


def summary(name, effects):
    moves, coupling = [effect.move for effect in effects], max(effect.coupling for effect in effects)
    return [name, len(moves), int(np.count_nonzero(moves)), f"{max(moves):.8f}", f"{coupling:g}"]


@dataclass(frozen=True, kw_only=True)
class Crafted(Classify):
    def query(self, context, state):
        module = with_weights(copy.deepcopy(self.module), state, "model")
        return replace(super().query(context, state), module=module)


def factors(folder, cases):
    rng, rows = np.random.default_rng(0), []
    for name, build in MODELS.items():
        torch.manual_seed(0)
        (module, draw), effects = build(0.1), []
        stage = Crafted(name=name, rounds=1, steps=2, weight=1, module=module)
        for _ in range(-(-cases // len(MODELS))):
            size = 600 if rng.random() < 0.02 and "attention" not in name else rng.integers(2, 10)
            drawn = [{"x": draw(rng), "y": rng.integers(CLASSES, size=1)} for _ in range(size)]
            units = Units([str(n) for n in range(size)], drawn.__getitem__)
            effects.append(
                Trial.draw(job_of(stage), stage, weights_of(module, "model"), rng).effect(units, [1])
            )
        rows.append(summary(name, effects))
    print_table(COLUMNS, rows)


def aimed_at(user, tries=200_000):
    """The seed and sample rate that would draw this user and hardly another, if the seed keyed the draws."""
    keys = np.array(
        [int.from_bytes(keyed_hash(seed.to_bytes(8), user)[:8]) for seed in range(tries)], np.uint64
    )
    lots = draws(keys, population._SAMPLING_DRAWS + FIRST_GRADIENT_STEP, 1)[:, 0]
    return int(lots.argmin()), 2 * float(lots.min()) + 1e-7


def timing(folder, jobs, users=400, target="a-user-7"):
    hub, rng, rows = StandInCoordinator(folder, "abc", users=users, visits=40), np.random.default_rng(0), []
    for home in hub.homes.values():
        set_policy(home, jobs_per_day=10 * jobs)
    path, (seed, aimed) = hub.data / "silos/a.csv", aimed_at(target)
    lines = path.read_text().splitlines(keepends=True)
    for attack, rate in ("a sample aimed at the user", aimed), ("all users", 1.0):
        present, seconds = rng.permutation(jobs) % 2 == 0, []
        for here in present:
            path.write_text("".join(line for line in lines if here or not line.startswith(f"{target},")))
            hub.plan(epsilon=0.01, seed=seed)
            hub.form()
            state = {**hub.snapshot.state, UNITS: torch.tensor(min(ENOUGH_USERS / rate, 1e10))}
            seconds.append([])
            for index in range(FIRST_GRADIENT_STEP, FIRST_GRADIENT_STEP + TIMED_STEPS):
                # CPU time, which is free of other programs' noise and so shows more than a coordinator sees.
                began = time.process_time()
                assert hub.step("a", index, state).HasField("release")
                seconds[-1].append(time.process_time() - began)
            for name in "abc":
                hub.end(name)
        first, later = np.array(seconds)[:, 0], np.array(seconds)[:, 1:]
        guesses = first, np.median(later, 1), later.min(1)
        pairs = present.sum() * (~present).sum()
        rows.append(
            [attack, jobs, *(mannwhitneyu(g[present], g[~present]).statistic / pairs for g in guesses)]
        )
    print_table(["attack", "jobs", "AUC, first step", "later steps' median", "their least"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("attack", choices=["sums", "factors", "timing"])
    parser.add_argument("count", type=int, help="cases, or jobs")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"sums": sums, "factors": factors, "timing": timing}[given.attack](Path(scratch), given.count)
