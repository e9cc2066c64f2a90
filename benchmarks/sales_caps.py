"""What the sales fit's caps on samples cost in accuracy. Prints Markdown.

Each case's largest silo is fitted alone and scored on the horizon before the test of `sales.py`, with one
group of caps raised four times. FEDKG_DATA names the folder of real data.
"""

import argparse
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from timing import print_table

import sales
from fedkg import simulate
from fedkg.tasks.sales.personal import column_selection, splits, student, trees
from fedkg.tasks.sales.personal.metrics import wape

CAPS = {
    "none": {},
    "windows, and the trees' rows": {
        splits: ("_TARGETS", "_MAX_TARGETS", "_MAX_WINDOWS", "_WINDOWS_PER_SERIES", "_MAX_PERIODS"),
        trees: ("_FINAL_ROWS",),
    },
    "the student's steps": {student: ("_MAX_STEPS",)},
    "series that choose the columns": {column_selection: ("_MAX_SERIES", "_MAX_PERIODS")},
}


def errors(case, folder):
    silos, _, origins = sales.load(replace(case, origins=case.origins + 1), folder)
    rows = max(silos.values(), key=len)
    history = rows[rows.date < origins[0]]
    future = sales.scored_rows(rows[rows.date < origins[1]], origins[0]).query("date >= @origins[0]")
    settings = {"horizon": case.horizon, "known_ahead": [name for name in rows if name in case.shared]}
    for caps in CAPS.values():
        with ExitStack() as stack:
            for module, name in ((module, name) for module, names in caps.items() for name in names):
                stack.enter_context(patch.object(module, name, 4 * getattr(module, name)))
            model = simulate("sales", {"a": history}, method="alone", settings=settings).models["a"]
        yield wape(future.sales.to_numpy(), model.forecast(history, future).forecast)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=sales.CASES)
    for name in parser.parse_args().cases:
        found = list(errors(sales.CASES[name], Path(os.environ["FEDKG_DATA"], "sales")))
        rows = [
            [cap, f"{each:.4f}", f"{100 * (each / found[0] - 1):+.1f}"]
            for cap, each in zip(CAPS, found, strict=True)
        ]
        print_table([f"{name}: raised", "WAPE", "change in %"], rows)


if __name__ == "__main__":
    main()
