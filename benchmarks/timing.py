"""What the benchmarks share: timing rivals in turn, and printing a table."""

import time

import numpy as np


def side_by_side(*rivals, repeats=9, clock=time.process_time):
    """Each one's median seconds. They take turns, so that a slow spell of the machine hits them alike."""
    spent = np.zeros((1 + repeats, len(rivals)))
    for turn in spent:
        for number, work in enumerate(rivals):
            began = clock()
            work()
            turn[number] = clock() - began
    return np.median(spent[1:], axis=0).tolist()


def print_table(columns, rows):
    for row in [columns, ["---"] * len(columns), *rows]:
        cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
