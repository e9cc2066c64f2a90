"""What retrieving candidates costs in accuracy, and how one recommendation's time grows with the catalogue.

Places that nobody visits are added at random within the data's own area. Prints Markdown.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
import poi_protocol as protocol

from fedkg.tasks.interface import Context
from fedkg.tasks.poi import evaluation, examples, personal, spec
from fedkg.tasks.poi.catalog import Catalog
from fedkg.tasks.poi.knowledge import Knowledge

SIZES = (10_000, 1_000_000)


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
    knowledge, test, ranks = model.knowledge, protocol.is_test(table), []
    everywhere = np.arange(len(knowledge.world.places))
    for user, start, end in zip(table.users, table.starts, table.starts[1:], strict=False):
        rows, targets = knowledge.own_places.rows_of(table, user), np.flatnonzero(test[start:end])
        asked = rows["time"][targets], rows["utc_offset"][targets]
        scene, extra = knowledge.scene(user, rows, *asked, also=everywhere)
        candidates, columns = examples.likeliest(scene, np.arange(len(targets)), len(everywhere), extra)
        best = np.take_along_axis(columns, model.ranker(candidates).topk(10).indices.numpy(), 1)
        hits = best == examples.visited_columns(scene, targets)[:, None]
        ranks.extend(np.where(hits.any(1), hits.argmax(1) + 1, np.inf))
    return evaluation.gains(ranks).mean()


def milliseconds(model, table):
    """The CPU time of one request for each user, after one to build the indexes."""
    spent = []
    for user, end in [(table.users[0], table.starts[1]), *zip(table.users, table.starts[1:], strict=True)]:
        began = time.process_time()
        model.suggest(table, user, table.time[end - 1 : end], table.utc_offset[end - 1 : end], 10)
        spent.append(1000 * (time.process_time() - began))
    return np.percentile(spent[1:], [50, 99])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="nyc")
    federation = protocol.federation(parser.parse_args().data)
    name, table = max(federation.silos.items(), key=lambda silo: len(silo[1]))
    training = federation.training[name]
    context = Context(settings=spec.Settings(), public=federation.catalog, seed=0)
    model = personal.fit(training, context, None, None).model
    rows = []
    for size in (len(federation.catalog), *SIZES):
        larger = replace(model, knowledge=Knowledge.of(training, padded(federation.catalog, size), None, 0))
        retrieved = protocol.score({name: larger}, {name: table})["all"].ndcg10
        whole = f"{ndcg_of_all(larger, table):.4f}" if size <= SIZES[0] else "-"
        rows.append([f"{size:,}", f"{retrieved:.4f}", whole, *milliseconds(larger, table)])
    protocol.print_table(["places", "NDCG@10", "scoring all", "CPU ms, p50", "p99"], rows)


if __name__ == "__main__":
    main()
