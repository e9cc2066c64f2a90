"""The published method against federated averaging, both with SASRec and without privacy. Prints Markdown."""

import argparse
import copy
import time
from dataclasses import replace

import numpy as np
import poi_protocol as protocol
import torch
from timing import print_table

from fedkg.task.base import Experiment
from fedkg.task.context import Context
from fedkg.task.registry import get_task
from fedkg.tasks.poi.baselines import procedure
from fedkg.tasks.poi.baselines.fitting import train, validation_rows
from fedkg.tasks.poi.baselines.ranker import SasRecRanker
from fedkg.tasks.poi.baselines.sasrec import WINDOW
from fedkg.tasks.poi.baselines.training import Sequences, train_epochs
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.personal import evaluation

CASES = [f"{name}:region" for name in protocol.DATA_SETS] + ["nyc:dirichlet"]
TUNING_EPOCHS = (3, 10)
NEGATIVES = 100


def sampled_ranks(model, table):
    """Ranks among 100 random places that the user never visits: the easier test that is usual in papers."""
    rng, place = np.random.default_rng(0), table.match(model.catalog).astype(np.int64)
    test, found = protocol.is_test(table), []
    for start, end in zip(table.starts, table.starts[1:], strict=False):
        rows = start + np.flatnonzero(test[start:end])
        lengths = np.minimum(rows - start, WINDOW)
        tokens = place.take((rows - lengths)[:, None] + np.arange(lengths.max()), mode="clip") + 1
        logits = model.ranker.network.next_places(torch.from_numpy(tokens), torch.from_numpy(lengths)).numpy()
        unvisited = np.delete(np.arange(len(model.catalog)), place[start:end])
        negatives = logits[:, rng.choice(unvisited, NEGATIVES, replace=False)]
        found.append(1 + (negatives >= logits[np.arange(len(rows)), place[rows], None]).sum(1))
    return np.concatenate(found)


def measure(models, silos):
    whole = protocol.score(models, silos)
    sampled = np.concatenate([sampled_ranks(models[name], table) for name, table in silos.items()])
    every = whole["all"]
    return [
        every.acc1,
        every.acc10,
        every.ndcg10,
        whole["new"].acc10,
        float(evaluation.gains(sampled).mean()),
    ]


def tuned(model, table, epochs, seed):
    """The plainest personalised baseline: the average, trained further on the silo's own check-ins."""
    network = copy.deepcopy(model.ranker.network)
    sequences = Sequences([table.select(~validation_rows(table, seed))], model.catalog)
    train_epochs(network, sequences, np.random.default_rng(seed), rate=procedure.RATE, epochs=epochs)
    return replace(model, ranker=SasRecRanker(network))


def compare(case, rounds, seed):
    federation = protocol.federation(*case.split(":"))
    tables, silos = federation.training, federation.silos
    context = Context(settings=PlaceSettings(rounds=rounds), public=federation.catalog, seed=seed)
    experiment = Experiment(get_task("poi"), context, tables, train_shared=None)
    models, seconds = {}, {}
    for method in ("published", "fedavg"):
        began = time.process_time()
        models[method] = {name: fit.model for name, fit in train(method, experiment).items()}
        seconds[method] = round(time.process_time() - began)
    for epochs in TUNING_EPOCHS:
        models[f"fedavg, then {epochs} local epochs"] = {
            name: tuned(model, tables[name], epochs, seed) for name, model in models["fedavg"].items()
        }
    figures = {method: measure(each, silos) for method, each in models.items()}
    rows = [[method, *each, seconds.get(method, "")] for method, each in figures.items()]
    for method in list(figures)[1:]:
        gains = (
            f"{a / b - 1:+.1%}" if b else "-"
            for a, b in zip(figures["published"], figures[method], strict=True)
        )
        rows.append([f"gain over {method}", *gains, ""])
    print_table([case, "Acc@1", "Acc@10", "NDCG@10", "new Acc@10", "sampled NDCG@10", "CPU s"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="DATA:SPLIT")
    parser.add_argument("--rounds", type=int, default=PlaceSettings().rounds)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for case in arguments.cases:
        compare(case, arguments.rounds, arguments.seed)


if __name__ == "__main__":
    main()
