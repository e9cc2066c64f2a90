"""What the caps on a user's rows cost the tabular task's shared models. Prints Markdown.

    python benchmarks/tabular_caps.py $FEDKG_DATA/tabular/readmission.csv.gz

The file is as for `tabular.py`. Real users seldom reach the caps, so several are merged into one. Each row of
the table has the same seeds and noise, and scores the shared model alone on the validation part.
"""

import argparse
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
from timing import print_table
from torch import nn

from fedkg.engine.planning import plan_job
from fedkg.simulation import private_steps
from fedkg.task.registry import get_task
from fedkg.task.tabular.data.declared import shared_rows
from fedkg.task.tabular.personal.metrics import auc
from fedkg.tasks.tabular.task import TabularPrediction
from tabular import dealt

# By model: how many users are merged, and the changes.
CASES = {
    "additive": (100, {"none": {}, "256 rows kept, not 64": {"additive_training._ROWS_KEPT": 256}}),
    "network": (20, {"none": {}, "64 rows kept, not 16": {"network._ROWS_KEPT": 64}}),
}


def network(task, inputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, 1))


def score(tables, test, positive, settings, seed):
    task, rng = get_task("tabular"), np.random.default_rng(seed)
    job = plan_job(task, tables, None, settings=settings, seed=seed)

    def noise(centres, deviation):
        return rng.normal(centres, deviation).round().astype(np.int64)

    with patch("fedkg.privacy.release.rounded_gaussian", noise):
        *_, (_, snapshot, _) = private_steps(job, tables)
    declaration = task.declaration(job.context.settings)
    rows = shared_rows(test, declaration) | {"features": np.zeros((len(test), 0))}
    return auc(task.shared_model(declaration).scores(snapshot.state, seed, rows)[:, 0], positive)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--models", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seeds", type=int, default=3)
    given, read, rows = parser.parse_args(), get_task("tabular").read, []
    silos, test, settings = dealt(given.data, 3, validation=True)
    scored = read(test), (test["label"] == "1").to_numpy(), settings
    for model in given.models:
        merged, changes = CASES[model]
        frames = [each.assign(unit_id=each["unit_id"].factorize()[0] // merged) for each in silos.values()]
        tables, usual = list(map(read, frames)), None
        size = sum(map(len, frames)) / sum(each["unit_id"].nunique() for each in frames)
        for name, values in changes.items():
            with ExitStack() as patches:
                if model == "network":
                    patches.enter_context(patch.object(TabularPrediction, "model", network))
                for constant, value in values.items():
                    patches.enter_context(patch(f"fedkg.task.tabular.shared.{constant}", value))
                aucs = np.array([score(tables, *scored, seed) for seed in range(given.seeds)])
            usual = aucs if usual is None else usual
            moved = 100 * (aucs / usual - 1)
            change = f"{moved.mean():+.1f} ({moved.min():+.1f} to {moved.max():+.1f})"
            rows.append([model, round(size), name, f"{aucs.mean():.4f}", change])
    print_table(["model", "rows a user", "change", "AUC", "%, with its range over the seeds"], rows)


if __name__ == "__main__":
    main()
