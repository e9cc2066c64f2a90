"""What the caps on samples in a next-place job cost, on the silos of `poi_discovery.py`. Prints Markdown.

Each row changes one cap, and is scored on the last tenth of the training part. `fit` pools the silos into
one, which is fitted alone. `job` runs the shared track, and fits the small silos. Caps that the data do not
reach are lowered instead, to show what they would cost a silo or a consortium that passes them so far.
"""

import argparse
import time
from collections import deque
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
from poi_discovery import DEALING, SMALL_SILO, TASK, federation_of
from timing import print_table

from fedkg.engine.planning import plan_job
from fedkg.simulation import private_steps
from fedkg.tasks.poi.personal import evaluation
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter


def changes(case, tables):
    rows, users = sum(map(len, tables)), sum(len(table.users) for table in tables)
    if case == "job":
        return {"users in the sampled stages, a quarter": {"common.state_keys.ENOUGH_USERS": users // 4}}
    return {
        "a place's visitors and moves, an eighth": {"personal.feature_store.MAX_VISITORS": 32},
        "a user's check-ins to learn from, all": {
            f"{module}.MAX_TARGETS": 256 for module in ("common.candidate_sampling", "personal.data_splits")
        },
        "check-ins to learn from, half": {"personal.data_splits.MAX_QUERIES": rows // 2},
        "users in collaborative features, half": {"personal.feature_store.MAX_USERS": users // 2},
    }


def latest(table):
    lengths = np.diff(table.starts)
    return np.arange(len(table)) >= (table.starts[1:] - np.maximum(lengths // 10, lengths > 1))[table.user]


def gains(model, table):
    """Each request's NDCG@10: among all places, and for first visits among new ones."""
    rows, new = (np.flatnonzero(latest(table) & each) for each in (True, table.first_visits))
    ranks = model.ranks(table, rows), model.ranks(table, new, CandidateFilter(new_only=True))
    return list(map(evaluation.gains, ranks))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["fit", "job"])
    parser.add_argument("data", choices=list(DEALING))
    arguments = parser.parse_args()
    federation, shared = federation_of(arguments.data), arguments.case == "job"
    tables = (
        list(federation.training.values()) if shared else [TASK.concatenate(federation.training.values())]
    )
    training = [table.select(~latest(table)).compact() for table in tables]
    job = plan_job(TASK, list(federation.training.values()), federation.catalog, settings={})
    most = SMALL_SILO * sum(len(table.users) for table in tables) if shared else np.inf
    scored = [(whole, part) for whole, part in zip(tables, training, strict=True) if len(whole.users) < most]
    rows, usual = [], None
    for name, values in ({"none": {}} | changes(arguments.case, training)).items():
        with ExitStack() as patches:
            for constant, value in values.items():
                patches.enter_context(patch(f"fedkg.tasks.poi.{constant}", value))
            began, state = time.process_time(), None
            if shared:
                state = deque(private_steps(job, training), maxlen=1)[0][1].for_silos.state
            models = [TASK.fit(part, job.context, state, None).model for _, part in scored]
            seconds = time.process_time() - began
            each = [gains(model, whole) for model, (whole, _) in zip(models, scored, strict=True)]
        found = [np.concatenate(part) for part in zip(*each, strict=True)]
        usual = usual or found
        moved = [100 * (now - before) / before.mean() for now, before in zip(found, usual, strict=True)]
        cells = (f"{each.mean():+.1f} ± {1.96 * each.std() / np.sqrt(len(each)):.1f}" for each in moved)
        rows.append([name, *cells, round(seconds)])
    print_table(["change", "NDCG@10, % with a 95% interval", "on new places", "CPU s"], rows)


if __name__ == "__main__":
    main()
