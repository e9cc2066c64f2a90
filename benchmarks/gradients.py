"""CPU time of one step's clipped gradients, beside a step without privacy and stock Opacus. Prints Markdown.

Every released model runs on its task's synthetic example: on one silo, and on units repeated to a larger one.
"""

import argparse
import copy
import tempfile
from collections import defaultdict
from dataclasses import fields
from functools import partial
from pathlib import Path

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from timing import print_table, side_by_side

from fedkg.engine.planning import plan_job
from fedkg.privacy.batching import UnitBatch
from fedkg.simulation import private_steps
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.registry import get_task, task_names
from fedkg.task.stage import Gradient
from fedkg.task.units import Units
from fedkg.tasks.poi.common import scorer, state_keys
from fedkg.tasks.poi.common.examples import Examples


def plain_step(query, batches):
    for batch in batches:
        query.loss(query.module, batch).sum().backward()


def plain_scorer_step(weights, batches):
    """Without privacy, the recommender would not give each user a copy of the weights."""
    for batch in batches:
        targets = Examples(**{field.name: batch[field.name].flatten(0, 1) for field in fields(Examples)})
        logits = batch["prior"].flatten(0, 1) + scorer.SHARED(weights, targets)
        (scorer.cross_entropy(logits, targets.label) * batch["sample_weight"].flatten()).sum().backward()


def stock_opacus(query, batches, clip):
    module = copy.deepcopy(query.module)
    hooked = GradSampleModule(module, loss_reduction="sum")
    options = {
        "noise_multiplier": 0,
        "max_grad_norm": clip,
        "expected_batch_size": 1,
        "loss_reduction": "sum",
    }
    optimiser = DPOptimizer(torch.optim.SGD(hooked.parameters(), lr=0), **options)

    def step():
        for batch in batches:
            optimiser.zero_grad()
            query.loss(module, batch).sum().backward()
            optimiser.clip_and_accumulate()

    return step


def packed(batches):
    keys = np.concatenate([batch.keys[batch.used] for batch in batches])
    tensors = {name: torch.cat([batch[name][batch.used] for batch in batches]) for name in batches[0].tensors}
    for start in range(0, len(keys), 1024):
        some = slice(start, start + 1024)
        yield UnitBatch(
            keys[some], {name: each[some] for name, each in tensors.items()}, np.arange(len(keys[some]))
        )


def compare(job, step, state, units):
    query = step.stage.query(job.context, state)
    population = job.population(units, secret=b"")
    # The others have no need of a unit's fixed row, and take each shape in batches of up to 1,024.
    by_shape = defaultdict(list)
    for batch in population.batches(step, state):
        by_shape[tuple(tensor.shape for tensor in batch.tensors.values())].append(batch)
    bare = [batch for alike in by_shape.values() for batch in packed(alike)]
    plain = [partial(plain_step, step.stage.query(job.context, state), bare)]
    if step.stage.name == "recommender":
        plain.append(partial(plain_scorer_step, state[state_keys.WEIGHTS].clone().requires_grad_(), bare))
    ours, opacus, *plain = side_by_side(
        partial(population.clipped_sum, step, state, query),
        stock_opacus(query, bare, step.stage.clip),
        *plain,
    )
    return [f"{1000 * min(plain):.1f}", ours / min(plain), opacus / min(plain)]


def rows_for(task, folder, large):
    settings = task.write_demo_data(folder) | (
        {"rounds": 1, "steps": 2} if "rounds" in task.settings_class.model_fields else {}
    )
    tables = [task.read(path) for path in silo_files(folder).values()]
    job = plan_job(task, tables, public_file(task, folder), settings=settings)
    own = task.units(tables[0], job.context)
    many = Units([str(number) for number in range(large)], lambda number: own.rows_of(number % len(own)))
    for step, snapshot, _ in private_steps(job, tables):
        if step.ends_stage and isinstance(step.stage.query(job.context, snapshot.state), Gradient):
            for units in own, many:
                yield [step.stage.name, len(units), *compare(job, step, snapshot.state, units)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=4000)
    large, rows = parser.parse_args().units, []
    for name in task_names():
        with tempfile.TemporaryDirectory() as folder:
            rows += rows_for(get_task(name), Path(folder), large)
    print_table(["model", "units", "no privacy, ms", "fedkg, ratio", "stock Opacus, ratio"], rows)


if __name__ == "__main__":
    main()
