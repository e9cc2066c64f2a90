"""What distillation adds over time, on the data and test of `poi_discovery.py`. Prints Markdown.

A first job reads the earlier half of each user's training check-ins, with a catalogue that lacks a fifth of
the places. Its models are PKD's teachers. A second job starts from it, with all check-ins and places. Each
row is the change that a component makes, with the standard error of that difference over the same requests.
"""

import argparse

import numpy as np
from poi_discovery import DEALING, TASK, federation_of, hits_of
from timing import print_table

from fedkg.engine.planning import plan_job
from fedkg.simulation import private_steps

FIRST_EPSILON, SECOND_EPSILON, KEPT = 4, 2, 0.25


def part_of(table, start, end):
    """Each user's check-ins from one share of their history up to another."""
    share = (np.arange(len(table)) - table.starts[table.user]) / np.diff(table.starts)[table.user]
    return table.select((start <= share) & (share < end)).compact()


def run_job(tables, catalog, epsilon, earlier=None, **settings):
    job = plan_job(TASK, list(tables.values()), catalog, settings=settings, epsilon=epsilon)
    history = []
    for _, snapshot, record in private_steps(job, list(tables.values()), earlier):  # noqa: B007
        history.append(record)
    return job, snapshot, history


def fitted(tables, job, snapshot, _, teachers=None):
    state = snapshot.for_silos.state
    return {
        name: TASK.fit(table, job.context, state, teachers and teachers[name]).model
        for name, table in tables.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=list(DEALING))
    federation = federation_of(data := parser.parse_args().data)
    tables = federation.training
    early, recent = (
        {name: part_of(each, *span) for name, each in tables.items()} for span in ((0, 0.5), (1 - KEPT, 1))
    )
    first = run_job(early, federation.catalog.sample(frac=0.8, random_state=0), FIRST_EPSILON)
    teachers, earlier = fitted(early, *first), first[0].as_earlier(first[1].state, first[2])
    second, without_gkd = (
        run_job(tables, federation.catalog, SECOND_EPSILON, earlier, gkd=each) for each in (True, False)
    )
    untaught = hits_of(data, fitted(tables, *second))
    pairs = {
        "GKD in the second job": (untaught, hits_of(data, fitted(tables, *without_gkd))),
        "PKD after the second job": (hits_of(data, fitted(tables, *second, teachers)), untaught),
        "PKD in a refresh on the latest quarter": [
            hits_of(data, fitted(recent, *first, each)) for each in (teachers, None)
        ],
    }
    rows = [["second job, no teacher", *(f"{each.mean():.3f}" for each in untaught.values())]]
    for name, (with_it, without) in pairs.items():
        changes = (with_it[column] - without[column] for column in untaught)
        rows.append(
            [name, *(f"{each.mean():+.3f} ± {each.std() / len(each) ** 0.5:.3f}" for each in changes)]
        )
    print_table([data, *untaught], rows)


if __name__ == "__main__":
    main()
