"""Can an outsider who holds a user's check-ins tell whether they were trained on? Prints Markdown.

Half of the users, chosen at random, train the shared track. The attacker holds everyone's check-ins, and a
reference trained on all of them without privacy, and asks how much better than the reference each release
fits the user. 0.5 is a coin's toss. `poi_protocol.py` says how the data are prepared.
"""

import argparse
import json
import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import poi_protocol as protocol
from scipy.stats import mannwhitneyu, norm
from timing import print_table

from fedkg.engine.planning import plan_job
from fedkg.simulation import private_steps, train_without_privacy
from fedkg.tables.write import write_csv
from fedkg.task.registry import get_task
from fedkg.tasks.poi.common import examples, state_keys, statistics
from fedkg.tasks.poi.common.candidate_pool import PlaceIndex
from fedkg.tasks.poi.common.places import Places
from fedkg.tasks.poi.common.scorer import SHARED, cross_entropy, prior_logits
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.stgan.rollout import sample_units

SILOS = 5
SYNTHETIC_PER_USER = 4


class Attacker:
    def __init__(self, job, table):
        reference = train_without_privacy(job, [table])
        self._catalog, units, rng = job.context.public, job.units(table), np.random.default_rng(0)
        self._visited = [np.unique(unit.rows["place"]) for unit in units]
        self._popularity = reference[state_keys.POPULARITY].double().numpy()
        places = Places.of(self._catalog)
        place_index = PlaceIndex(
            places, statistics.PlaceCounts.of(reference[state_keys.COUNTS].numpy(), places)
        )
        self._examples = [examples.of_unit(unit.rows, place_index, 46, rng) for unit in units]
        self._reference = self._fits(reference)

    def scores(self, state):
        return {name: fit - self._reference[name] for name, fit in self._fits(state).items()}

    def _fits(self, state):
        synthetic = sample_units(state, self._catalog, SYNTHETIC_PER_USER * len(self._visited), 0)
        visits = np.concatenate([np.unique(unit.rows["place"]) for unit in synthetic])
        weights = state[state_keys.WEIGHTS]
        losses = [
            float(cross_entropy(prior_logits(own) + SHARED(weights, own), own.label).mean()) if own else 0.0
            for own in self._examples
        ]
        return {
            "released counts": self._overlap(state[state_keys.COUNTS][: len(self._catalog)].double().numpy()),
            "shared scorer": -np.array(losses),
            "synthetic data": self._overlap(np.bincount(visits, minlength=len(self._catalog))),
        }

    def _overlap(self, counts):
        """Rare places tell the most."""
        share = counts / counts.sum() / (self._popularity + 1)
        return np.array([share[places].sum() / math.sqrt(len(places)) for places in self._visited])


def attack(attacker, table, job_at, epsilons, seed):
    """By epsilon and target: the AUC, and the part of the members found at 1% false alarms."""
    member = np.random.default_rng(seed).permutation(len(table.users)) % 2 == 0
    silos = [table.select((member & (np.arange(len(member)) % SILOS == n))[table.user]) for n in range(SILOS)]

    states = {"no privacy": train_without_privacy(job_at(), silos)}
    for epsilon in epsilons:
        *_, (_, snapshot, _) = private_steps(job_at(epsilon=epsilon), silos)
        states[f"epsilon {epsilon:g}"] = snapshot.state
    for name, state in states.items():
        for target, score in attacker.scores(state).items():
            inside, outside = score[member], score[~member]
            auc = mannwhitneyu(inside, outside).statistic / inside.size / outside.size
            yield (name, target), (auc, np.mean(inside > np.quantile(outside, 0.99)))
    for epsilon in epsilons:
        mu = math.sqrt(job_at(epsilon=epsilon).spec.cost)
        yield (f"epsilon {epsilon:g}", "any attack, at most"), norm.cdf([mu / 2**0.5, mu + norm.ppf(0.01)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="nyc")
    parser.add_argument("--epsilon", type=float, nargs="*", default=[4, 1])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    federation = protocol.federation(given.data)
    table = CheckIns.concatenate(federation.silos.values())
    with tempfile.TemporaryDirectory() as scratch:
        write_csv(federation.catalog.columns(), catalog := Path(scratch, "catalog.csv"))
        job_at = partial(
            plan_job, get_task("poi"), [table] * SILOS, catalog, settings={"rounds": given.rounds}
        )
        attacker = Attacker(job_at(), table)
        runs = [dict(attack(attacker, table, job_at, given.epsilon, seed)) for seed in range(given.runs)]
    rows = [[*key, *np.mean([run[key] for run in runs], axis=0).tolist()] for key in sorted(runs[0])]
    if given.json:
        print(json.dumps(rows))
    else:
        print_table(["training", "target", "AUC", "found at 1% false alarms"], rows)


if __name__ == "__main__":
    main()
