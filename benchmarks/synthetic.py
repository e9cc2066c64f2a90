"""Synthetic check-ins against the real ones that they were learnt from. Prints Markdown.

Each figure is a Jensen-Shannon divergence in bits, so lower is closer. The private rows come from the shared
track of a default job, with its real noise, which `poi_discovery.py` keeps in the same --cache.
"""

import argparse
import datetime
from collections import defaultdict
from pathlib import Path

import numpy as np
import poi_discovery
from timing import print_table

from fedkg.privacy.accounting import cost_of
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal import synthesis
from fedkg.tasks.poi.report import fidelity
from fedkg.tasks.poi.stgan import flows
from fedkg.tasks.poi.stgan.spatial_index import spatial_index_of

STGAN_SHARE = 0.1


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


def markov(real, catalog, silos, rng):
    """A chain over regions, from users' clipped counts of moves with the noise of ST-GAN's whole budget.

    It is given the real lengths and times for nothing, and the threshold for noisy counts that suits it best.
    """
    index, place, cells = spatial_index_of(catalog), real.match(catalog), flows.REGIONS**2
    entry, value = flows.entries(real.user.astype(np.int64), place, real.time, index)
    deviation = (silos / (silos - silos // 3) / (STGAN_SHARE * cost_of(4, 1e-6))) ** 0.5
    # Moves alone may fill a user's norm, of which they have 0.85 in the job.
    noisy = np.bincount(entry, value / 0.85)[:cells] + rng.normal(0, deviation, cells)
    leaves = 1 - np.eye(flows.REGIONS).ravel()
    truth = np.bincount(entry, value)[:cells] * leaves
    options = (np.where(noisy > threshold * deviation, noisy, 1e-6) for threshold in (0, 1, 1.5, 2, 2.5, 3))
    counts = min(options, key=lambda each: fidelity.jensen_shannon(truth, each * leaves)).reshape(
        flows.REGIONS, -1
    )
    cumulative, lengths = (counts / counts.sum(1, keepdims=True)).cumsum(1), np.diff(real.starts)
    region = rng.choice(flows.REGIONS, len(real), p=counts.sum(1) / counts.sum())
    for position in range(1, lengths.max()):
        rows = real.starts[:-1][lengths > position] + position
        region[rows] = (cumulative[region[rows - 1], :-1] < rng.random((len(rows), 1))).sum(1)
    rank = ((region + rng.random(len(real))) * len(catalog) / flows.REGIONS).astype(int)
    return with_moves(real, catalog, index.places[rank], np.diff(real.time, prepend=0))


def one_run(data, cache, seed):
    federation, rng = poi_discovery.federation_of(data), np.random.default_rng(seed)
    job, state = poi_discovery.shared_track(poi_discovery.Run(data, seed=seed), cache)
    catalog, real = job.context.public, CheckIns.concatenate(federation.training.values())

    def histograms(table):
        units = list(job.units(table))
        return fidelity.distributions(units, catalog) | fidelity.structure(units, catalog)

    generator, users, target = synthesis.generator_state(state), len(real.users), histograms(real)
    start = datetime.datetime.fromtimestamp(real.time.min(), datetime.UTC).date()
    tables = {
        "uniform": uniform(real, catalog, rng),
        "Markov": markov(real, catalog, len(federation.silos), rng),
        "ST-GAN, before calibration": synthesis.sample(generator, catalog, users, seed),
        "ST-GAN": synthesis.synthesize(generator, catalog, users, seed, start),
    }
    for name, table in tables.items():
        yield name, fidelity.divergences(target, histograms(table))
    half = (rng.random(users) < 0.5)[real.user]
    yield (
        "two halves of the real users",
        fidelity.divergences(*(histograms(real.select(each)) for each in (half, ~half))),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=list(poi_discovery.DEALING))
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.data_sets:
        runs = defaultdict(list)
        for seed in range(arguments.runs):
            for generator, figures in one_run(name, arguments.cache, seed):
                runs[generator].append(list(figures.values()))
        rows = [
            [generator, *map(poi_discovery.summary, np.array(each).T)] for generator, each in runs.items()
        ]
        print_table([name, *figures], rows)


if __name__ == "__main__":
    main()
