"""What retrieving candidates costs in accuracy, and how one recommendation's time grows with the catalogue.

Places that nobody visits are added at random within the data's own area. Prints Markdown.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import poi_protocol as protocol
import torch
from serving import percentiles, served
from timing import print_table

from fedkg.tables.write import write_csv
from fedkg.task.context import Context
from fedkg.tasks.poi.baselines.sasrec import WINDOW, SasRec
from fedkg.tasks.poi.common import candidate_pool
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.personal import evaluation, fitting, ranker
from fedkg.tasks.poi.personal.feature_store import FeatureStore

SIZES = {10_000: 1, 1_000_000: 16}
"""Scoring a million places takes seconds a request, so only one user in so many is scored."""
COLUMNS = {
    "speed": ["Python p50, ms", "p99", "HTTP p50", "p99", "SASRec p50"],
    "accuracy": ["requests", "NDCG@10", "scoring all"],
}


def padded(catalog, size):
    rng, more = np.random.default_rng(0), size - len(catalog)
    like = rng.integers(len(catalog), size=more)
    return Catalog(
        np.concatenate([catalog.ids, np.array([f"added-{i}" for i in range(more)], object)]),
        np.concatenate([catalog.latitude, catalog.latitude[like] + rng.normal(0, 0.01, more)]),
        np.concatenate([catalog.longitude, catalog.longitude[like] + rng.normal(0, 0.01, more)]),
        np.concatenate([catalog.category, catalog.category[like]]),
        catalog.categories,
    )


def ndcg_of_all(model, table):
    """NDCG@10 when every place in the catalogue is a candidate."""
    places = len(model.feature_store.place_index.places)
    with patch.object(candidate_pool, "ALWAYS_RETRIEVED", places), patch.object(ranker, "RANKED_NEW", places):
        ranks = [model.ranks(table, row) for row in np.flatnonzero(protocol.is_test(table))[:, None]]
    return evaluation.gains(ranks).mean()


def accuracy(model, table, every):
    """On one user in `every`: how many requests, then NDCG@10 with retrieval and without."""
    table = table.select(table.user % every == 0)
    retrieved = protocol.score({"": model}, {"": table})["all"].ndcg10
    return [protocol.is_test(table).sum(), f"{retrieved:.4f}", f"{ndcg_of_all(model, table):.4f}"]


def speed(fit, table):
    """One request for each user: through Python, over HTTP, and by SASRec's network alone."""
    now = table.time[-1:] + 10**8, table.utc_offset[-1:]
    in_python = percentiles(partial(fit.model.suggest, table, user, *now, 10) for user in table.users)
    with tempfile.TemporaryDirectory() as folder:
        write_csv(table.columns(), file := Path(folder, "silo.csv"))
        with served("poi", file, fit) as ask:
            over_http = percentiles(partial(ask, {"user_id": user}) for user in table.users)
    network, tokens = SasRec(len(fit.model.catalog)), torch.arange(WINDOW)[None]
    peer = percentiles([lambda: network.next_places(tokens, torch.tensor([WINDOW])).topk(10)] * 100)
    return [*in_python, *over_http, peer[0]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("data", nargs="?", default="nyc")
    given = parser.parse_args()
    federation = protocol.federation(given.data)
    name, table = max(federation.silos.items(), key=lambda silo: len(silo[1]))
    training = federation.training[name]
    context = Context(settings=PlaceSettings(), public=federation.catalog, seed=0)
    fit, rows = fitting.fit(training, context, None, None), []
    for size, every in SIZES.items():
        model = replace(
            fit.model, feature_store=FeatureStore.of(training, padded(federation.catalog, size), None, 0)
        )
        figures = (
            speed(replace(fit, model=model), table)
            if given.what == "speed"
            else accuracy(model, table, every)
        )
        rows.append([f"{size:,}", *figures])
    print_table(["places", *COLUMNS[given.what]], rows)


if __name__ == "__main__":
    main()
