"""FedAvg: one shared model on the declared columns, trained in each silo in turn and averaged."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedkg.task.base import Experiment
from fedkg.task.baselines import Weights, federated_averaging
from fedkg.task.model import Fit
from fedkg.task.tabular.columns import Declaration
from fedkg.task.tabular.common.shared_model import features_of
from fedkg.task.tabular.data.declared import shared_rows, targets
from fedkg.task.tabular.data.table import RowTable
from fedkg.task.tabular.personal.fitting import fit
from fedkg.task.tabular.personal.model import Predictor
from fedkg.task.tabular.shared.histograms import exact_scales
from fedkg.task.units import Rows


def fedavg(task: Predictor, declaration: Declaration, experiment: Experiment) -> Mapping[str, Fit]:
    """Bins and scales are exact, from all silos' rows."""
    seed, rounds, model = (
        experiment.context.seed,
        experiment.context.settings.rounds,
        task.shared_model(declaration),
    )
    silos = [_labelled_rows(task, declaration, table) for table in experiment.tables.values()]
    scales = exact_scales(declaration, {name: np.concatenate([s[name] for s in silos]) for name in silos[0]})

    def train(weights: Weights, rows: Rows, number: int) -> Weights:
        return model.train_locally({**scales, **weights}, seed, rows)

    sizes = [len(rows["target"]) for rows in silos]
    state = {**scales, **federated_averaging(model.first_weights(seed), silos, sizes, rounds, train)}
    tables = experiment.tables.items()
    return {name: fit(task, declaration, table, seed, state, personalise=False) for name, table in tables}


def _labelled_rows(task: Predictor, declaration: Declaration, table: RowTable) -> dict[str, Any]:
    target = targets(table, declaration).clip(*declaration.target_range)
    rows = {
        name: each[~np.isnan(target)]
        for name, each in (shared_rows(table, declaration) | {"target": target}).items()
    }
    return rows | {"features": features_of(task, declaration, rows["texts"])}
