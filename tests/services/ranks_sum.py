"""Run as several ranks: saves every step's un-noised sum over the ranks, beside one process's."""

import sys
from pathlib import Path

import numpy as np

from fedkg.engine.planning import plan_job
from fedkg.privacy.clipping import read_total
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.registry import usable_tasks
from fedkg_silo import ranks
from fedkg_silo.registry import Dataset


def sums(task, folder):
    settings = task.write_demo_data(folder) | (
        {"rounds": 1, "steps": 2} if "rounds" in task.settings_class.model_fields else {}
    )
    path = next(iter(silo_files(folder).values()))
    table = task.read(path)
    job = plan_job(task, [table] * 3, public_file(task, folder), settings=settings, groups=2)
    dataset = Dataset(task.name, task.name, path, table.options.model_dump(mode="json"))
    # The other rank reads the whole file, and must leave the forgotten out too.
    forgotten = job.units(table).ids[::7]
    units = job.units(task.without(table, forgotten.__contains__))
    sharded = ranks.population(job, dataset, units, secret=b"key")
    single, state = job.population(units, secret=b"key"), job.task.initial_state(job.context, None)
    for step in job.spec.steps:
        for each in (single, sharded) if step.index == 12 else ():
            each.drop(set(units.ids[::5]))
            each.count_only([at % 3 > 0 for at in range(len(units))])
        query = step.stage.query(job.context, state)
        pair = [each.clipped_sum(step, state, query) for each in (single, sharded)]
        yield f"{task.name}-{step.index}", np.array(pair) / step.stage.clip
        state = step.stage.apply_update(
            job.context, step, state, read_total(query, pair[0], step.stage.clip, deviation=0.01)
        )


if __name__ == "__main__":
    out = Path(sys.argv[1])
    with ranks.joined(out) as rank:
        if rank:
            ranks.follow()
        else:
            tasks = [task for task in usable_tasks() if task.name in sys.argv[2:] or not sys.argv[2:]]
            np.savez(out / "sums", **{k: v for task in tasks for k, v in sums(task, out / task.name)})
