"""The methods without privacy that every task has, and federated averaging for those that use it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fedkg.task.base import Baseline, Experiment
from fedkg.task.model import Fit

Silo = TypeVar("Silo")
Weights = Mapping[str, Any]
"""Named NumPy arrays or tensors."""


def alone(experiment: Experiment) -> dict[str, Fit]:
    """Each silo fits its personal model with no shared track."""
    task, context = experiment.task, experiment.context
    return {name: task.fit(table, context, None, None) for name, table in experiment.tables.items()}


def pooled(experiment: Experiment) -> dict[str, Fit]:
    """One personal model on all silos' rows."""
    task, tables = experiment.task, experiment.tables
    return dict.fromkeys(tables, task.fit(task.concatenate(tables.values()), experiment.context, None, None))


def published(experiment: Experiment) -> dict[str, Fit]:
    """The task's own method, with no clipping and no noise."""
    task, context, state = experiment.task, experiment.context, experiment.train_shared()
    return {name: task.fit(table, context, state, None) for name, table in experiment.tables.items()}


DEFAULT_BASELINES: Mapping[str, Baseline] = {"alone": alone, "pooled": pooled, "published": published}


def weighted_average(models: Sequence[Weights], sizes: Sequence[int]) -> dict[str, Any]:
    total = max(sum(sizes), 1)
    return {
        name: sum(model[name] * (size / total) for model, size in zip(models, sizes, strict=True))
        for name in models[0]
    }


def federated_averaging(
    weights: Weights,
    silos: Sequence[Silo],
    sizes: Sequence[int],
    rounds: int,
    train: Callable[[Weights, Silo, int], Weights],
) -> Weights:
    """FedAvg: in each round every silo runs `train(weights, silo, round)`, and the results are averaged."""
    for number in range(rounds):
        weights = weighted_average([train(weights, silo, number) for silo in silos], sizes)
    return weights
