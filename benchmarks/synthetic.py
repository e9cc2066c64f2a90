"""Synthetic check-ins against the real ones that they were learnt from. Prints Markdown.

Each figure is a Jensen-Shannon divergence in bits, so lower is closer. The private rows come from the shared
track of a default job over ten silos, with its real noise.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import poi_protocol as protocol
from timing import print_table

from fedkg.engine.planning import plan_job
from fedkg.simulation import private_steps
from fedkg.tables.write import write_csv
from fedkg.task.registry import get_task
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal import local_stgan
from fedkg.tasks.poi.report import fidelity
from fedkg.tasks.poi.stgan import training
from fedkg.tasks.poi.stgan.rollout import sample_units

PHASES = {"stgan_likelihood": "private, likelihood only", "stgan_adversarial": "private, all three phases"}


def with_moves(real, catalog, place, gaps):
    """Histories of the real lengths and starting times, at these places and with these gaps before them."""
    elapsed, first = np.cumsum(gaps), real.starts[real.user]
    time = real.time[first] + elapsed - elapsed[first]
    where = catalog.latitude[place], catalog.longitude[place]
    return CheckIns.from_rows(real.users[real.user], catalog.ids[place], time, *where)


def uniform(real, catalog, rng):
    """Any place, after any gap up to twice the mean."""
    mean = np.diff(real.time)[np.diff(real.user) == 0].mean()
    return with_moves(
        real, catalog, rng.integers(len(catalog), size=len(real)), rng.uniform(0, 2 * mean, len(real))
    )


def markov(real, catalog, rng):
    """Replays a random real move out of the current place, with its gap. A dead end starts anywhere."""
    place = real.match(catalog)
    moves = np.flatnonzero(np.diff(real.user) == 0)
    moves = moves[np.argsort(place[moves])]
    bounds = np.searchsorted(place[moves], np.arange(len(catalog) + 1))
    walked, gaps, lengths = place.copy(), np.zeros(len(real), np.int64), np.diff(real.starts)
    for position in range(1, lengths.max()):
        rows = real.starts[:-1][lengths > position] + position
        low, high = bounds[walked[rows - 1]], bounds[walked[rows - 1] + 1]
        move = moves[rng.integers(np.where(high > low, low, 0), np.where(high > low, high, len(moves)))]
        walked[rows], gaps[rows] = place[move + 1], real.time[move + 1] - real.time[move]
    return with_moves(real, catalog, walked, gaps)


def private_states(job, tables):
    for step, snapshot, _ in private_steps(job, tables):
        if step.ends_stage and step.stage.name in PHASES:
            yield PHASES[step.stage.name], snapshot.state
            if step.stage.name == "stgan_adversarial":
                return


def one_run(federation, epsilon, seed):
    catalog, tables, rng = federation.catalog, list(federation.silos.values()), np.random.default_rng(seed)
    task = get_task("poi")
    with tempfile.TemporaryDirectory() as scratch:
        write_csv(catalog.columns(), public := Path(scratch, "catalog.csv"))
        job = plan_job(task, tables, public, settings={}, epsilon=epsilon, seed=seed)
    real = CheckIns.concatenate(tables)
    units = list(task.units(real, job.context))
    target = fidelity.distributions(units, catalog)

    def divergences(synthetic):
        return fidelity.divergences(target, fidelity.distributions(list(synthetic), catalog))

    for name, make in [("uniform", uniform), ("Markov, no privacy", markov)]:
        yield name, divergences(task.units(make(real, catalog, rng), job.context))
    states = [
        ("untrained", training.untrained_state()),
        *private_states(job, tables),
        ("local tuning on everyone, no privacy", local_stgan.tune(real, catalog, None, seed)),
    ]
    for name, state in states:
        yield f"ST-GAN, {name}", divergences(sample_units(state, catalog, len(units), seed))
    halves = np.array_split(rng.permutation(len(units)), 2)
    histograms = (fidelity.distributions([units[i] for i in half], catalog) for half in halves)
    yield "half of the real users against the rest", fidelity.divergences(*histograms)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=protocol.DATA_SETS)
    parser.add_argument("--epsilon", type=float, default=4.0)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.data_sets:
        federation, runs = protocol.federation(name), defaultdict(list)
        for seed in range(arguments.runs):
            for generator, figures in one_run(federation, arguments.epsilon, seed):
                runs[generator].append(list(figures.values()))
        rows = [
            [generator, *(f"{x.mean():.3f} ± {x.std():.3f}" for x in np.array(each).T)]
            for generator, each in runs.items()
        ]
        print_table([name, *figures], rows)


if __name__ == "__main__":
    main()
