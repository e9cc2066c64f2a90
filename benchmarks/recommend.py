"""Requests a second in `recommend`, from CSV files to columns, by CPU time. Prints Markdown.

It uses only names that release 0.1.0 has too, so that both can be run on the same model.
"""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd
from timing import print_table

import fedkg


def rate(model, history, requests):
    """The best of three. Reading the history is timed apart, by a call with one request, and left out."""

    def seconds(rows):
        with tempfile.TemporaryDirectory() as folder:
            rows[["user_id", "timestamp"]].to_csv(file := Path(folder, "requests.csv"), index=False)
            began = time.process_time()
            model.recommend(history, file).columns()
            return time.process_time() - began

    whole, fixed = (min(seconds(rows) for _ in range(3)) for rows in (requests, requests.head(1)))
    return (len(requests) - 1) / (whole - fixed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("history", type=Path, help="a CSV file with user_id and timestamp, in order of time")
    given = parser.parse_args()
    model, users = fedkg.load(given.model), pd.read_csv(given.history, dtype=str).groupby("user_id")
    rows = [[each, f"{rate(model, given.history, users.tail(each)):,.0f}"] for each in (1, 5)]
    print_table(["requests for each user", "requests a second"], rows)


if __name__ == "__main__":
    main()
