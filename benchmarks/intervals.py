"""How often the statistics' 95% intervals cover the bounded true values, and how large the errors are.

Every run is a whole job, with the real releases, noise and masks. Only the silos' un-noised sums are reused.
Errors are divided by what the charged noise implies, which is worked out here from epsilon, c and the bounds
alone; for means and quantiles, by the delta method. Prints Markdown.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

import numpy as np
from timing import print_table

from fedkg.engine.job import Summed, advance
from fedkg.engine.planning import plan_job
from fedkg.privacy.accounting import cost_of
from fedkg.privacy.release import make_release
from fedkg.service.settings import read_toml
from fedkg.simulation import form_cohort, train_without_privacy
from fedkg.tables.options import ReadOptions
from fedkg.task.data_folder import silo_files
from fedkg.task.registry import get_task
from fedkg.tasks.statistics.common import layout
from fedkg_crypto.secure_sum import RunningSum


def released_states(job, tables, runs):
    populations = [job.population(job.units(table), secret=b"") for table in tables]
    for _ in range(runs):
        snapshot, cohort = job.start(), form_cohort(len(tables))
        for step in job.spec.steps:
            request = job.request(step, snapshot, len(tables))
            words = RunningSum(request.params.size, bits=request.params.bits)
            for population, masks in zip(populations, cohort, strict=True):
                words.add(make_release(request, population, masks))
            snapshot, _ = advance(job, step, snapshot, Summed(request, words))
        yield snapshot.state


def implied_errors(query, totals, truth, deviation):
    """Each figure's standard error, if each of the query's totals has noise of this deviation."""
    totals, edges = totals.reshape(query.groups, -1), np.array(query.edges)
    if query.measure == "mean":
        part = (truth - edges[0]) / np.ptp(edges)
        return deviation * np.ptp(edges) * np.hypot(part, 1 - part) / totals.sum(1)
    if query.measure == "quantiles":
        points = truth.reshape(query.groups, -1)
        below = ((points[..., None] - edges[:-1]) / np.diff(edges)).clip(0, 1)
        density = np.take_along_axis(totals / np.diff(edges), edges[1:-1].searchsorted(points), 1)
        spread = np.linalg.norm(below - np.array(query.quantiles)[:, None], axis=2)
        return (deviation * spread / density).ravel()
    return np.full(len(truth), deviation)


def measure(folder, settings, runs, epsilon=4.0, options=None):
    """By query: its measure, its figures that have a true value, their coverage, and their relative error."""
    task = get_task("statistics")
    tables = [task.read(path, options) for path in silo_files(folder).values()]
    job = plan_job(task, tables, None, settings=settings, epsilon=epsilon)
    exact = train_without_privacy(job, tables)
    answers = [task.answer(job.context, state).figures for state in released_states(job, tables, runs)]
    members, queries = len(tables), job.context.settings.queries
    variance = members / (members - job.spec.colluders) / cost_of(epsilon, job.spec.delta)
    slots, rows = layout.lay_out(job.context.settings), []
    for query, slot, true, *found in zip(
        queries, slots, task.answer(job.context, exact).figures, *answers, strict=True
    ):
        truth = true.interval.estimate
        known = np.isfinite(truth)
        estimate, low, high = np.array([each.interval for each in found]).swapaxes(0, 1)[..., known]
        deviation = query.bound * math.sqrt(variance * sum(q.weight for q in queries) / query.weight)
        with np.errstate(all="ignore"):
            totals = exact[layout.TOTALS].numpy()[slot.start : slot.end] / slot.gain
            implied = implied_errors(query, totals, truth, deviation)[known]
        covered = float(np.mean((low <= truth[known]) & (truth[known] <= high)))
        error = math.sqrt(np.nanmean(((estimate - truth[known]) / implied) ** 2))
        rows.append([query.name, query.measure, int(known.sum()), covered, error])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a data folder; by default the synthetic example")
    parser.add_argument("--settings", type=Path, help="the queries; needed with --data")
    parser.add_argument("--read-as")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--epsilon", type=float, default=4.0)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.data or Path(scratch)
        settings = read_toml(args.settings) if args.data else get_task("statistics").write_demo_data(folder)
        rows = measure(folder, settings, args.runs, args.epsilon, ReadOptions(read_as=args.read_as))
    if args.json:
        print(json.dumps(rows))
    else:
        print_table(["query", "measure", "figures", "covered", "error over implied"], rows)


if __name__ == "__main__":
    main()
