"""What the caps on samples in a next-place fit cost, on real check-ins pooled into one silo. Prints Markdown.

Each model is fitted alone, with one cap changed, and scored on the last tenth of the training part. Caps that
the data do not reach are lowered instead, to show what they would cost a silo that passes them so far.
"""

import argparse
import time
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import poi_protocol as protocol
from timing import print_table

from fedkg.task.context import Context
from fedkg.task.registry import get_task
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.personal import evaluation

VISITS = "personal.collaborative_features"


def changes(table):
    return {
        "none": {},
        "a place's visitors and moves, times 8": {f"{VISITS}.MAX_VISITORS": 256, f"{VISITS}.MAX_MOVES": 2048},
        "a user's check-ins to learn from, all": {
            f"{module}.MAX_TARGETS": 256 for module in ("common.candidate_sampling", "personal.data_splits")
        },
        "examples, a quarter of the rows": {"personal.data_splits.MAX_EXAMPLES": len(table) // 4},
        "users in collaborative features, half": {"personal.feature_store.MAX_USERS": len(table.users) // 2},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=protocol.DATA_SETS)
    task, federation = get_task("poi"), protocol.federation(parser.parse_args().data, silos=2)
    table, rows, usual = task.concatenate(federation.training.values()), [], None
    held_out = protocol.is_test(table)
    context = Context(settings=PlaceSettings(), public=federation.catalog, seed=0)
    for name, values in changes(training := table.select(~held_out).compact()).items():
        with ExitStack() as patches:
            for constant, value in values.items():
                patches.enter_context(patch(f"fedkg.tasks.poi.{constant}", value))
            began = time.process_time()
            model = task.fit(training, context, None, None).model
            seconds = time.process_time() - began
            gains = evaluation.gains(protocol.ranks(model, table, held_out)[0])
        usual = gains if usual is None else usual
        moved = 100 * (gains - usual) / usual.mean()
        change = f"{moved.mean():+.1f} ± {1.96 * moved.std() / np.sqrt(len(moved)):.1f}"
        rows.append([name, len(gains), f"{gains.mean():.4f}", change, round(seconds)])
    print_table(["change", "requests", "NDCG@10", "%, with a 95% interval", "the fit's CPU s"], rows)


if __name__ == "__main__":
    main()
