"""Runs a procedure, and turns its networks into personal models with their scores."""

from collections import Counter
from dataclasses import replace

import numpy as np

from fedkg.task.base import Experiment
from fedkg.task.model import Fit
from fedkg.tasks.poi.baselines import procedure
from fedkg.tasks.poi.baselines.ranker import SasRecRanker
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.evaluation import Validation, acc1_scores, rank_of, score
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.model import PlaceModel

# SASRec needs many more rounds than the small scorer, for which a job's `rounds` are chosen. A round of
# fedavg costs a third as much, so it gets three times as many.
_METHODS = {"published": (procedure.published, 4), "fedavg": (procedure.fedavg, 12)}
_USERS_VALIDATED = 100
_CHECK_INS_HELD_OUT = 3


def train(method: str, experiment: Experiment) -> dict[str, Fit]:
    """Run `published` or `fedavg`."""
    tables, context = experiment.tables, experiment.context
    run, rounds = _METHODS[method]
    earlier = [table.select(~validation_rows(table, context.seed)) for table in tables.values()]
    outcome = run(earlier, context.public, rounds * context.settings.rounds, context.seed)
    fits = {}
    for silo, (name, table) in enumerate(tables.items()):
        store = FeatureStore.of(table, context.public, None, context.seed)
        model = PlaceModel(store, SasRecRanker(outcome.personal[silo]), outcome.generator)
        scores = _validate(model, SasRecRanker(outcome.shared), table, validation_rows(table, context.seed))
        model = replace(model, validation=scores)
        fits[name] = Fit(
            model=model, metric="Acc@1", scores=acc1_scores(scores), metrics=outcome.metrics[silo]
        )
    return fits


def validation_rows(table: CheckIns, seed: int) -> Array:
    """Marks some users' last check-ins. Few, since SASRec knows only the visits that it trains on."""
    counts = np.minimum(np.diff(table.starts) // 5, _CHECK_INS_HELD_OUT)
    counts[np.random.default_rng(seed).permutation(np.flatnonzero(counts))[_USERS_VALIDATED:]] = 0
    marked: Array = np.arange(len(table)) >= (table.starts[1:] - counts)[table.user]
    return marked


def _validate(model: PlaceModel, shared: SasRecRanker, table: CheckIns, held_out: Array) -> Validation:
    rows, user, ids = np.flatnonzero(held_out), table.user, table.place_ids[table.place]
    pasts = [ids[table.starts[user[row]] : row][::-1].tolist() for row in rows]

    most_visited = ([place for place, _ in Counter(past).most_common(10)] for past in pasts)
    ranks = {
        "most visited": np.array(list(map(rank_of, ids[rows], most_visited))),
        "shared": replace(model, ranker=shared).ranks(table, rows),
        "personal": model.ranks(table, rows),
    }
    new = [truth not in past for truth, past in zip(ids[rows], pasts, strict=True)]
    return {name: score(rank, new) for name, rank in ranks.items()}
