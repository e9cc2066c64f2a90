"""The methods without privacy that every task has, and federated averaging for those that use it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from fedkg.task.base import Baseline, Experiment, Task
from fedkg.task.context import Context
from fedkg.task.model import Fit, Model
from fedkg.task.parallel import parallel_map
from fedkg.task.stage import State

Silo = TypeVar("Silo")
Weights = Mapping[str, Any]
"""Named NumPy arrays or tensors."""


def fit_each(
    task: Task,
    tables: Mapping[str, Any],
    context: Context,
    state: State | None,
    previous: Mapping[str, Model] | None = None,
) -> Iterator[tuple[str, Fit]]:
    """Each silo's name and personal model, fitted side by side."""
    with parallel_map(len(tables)) as for_each:
        fits = for_each(
            lambda name: task.fit(tables[name], context, state, (previous or {}).get(name)), tables
        )
        yield from zip(tables, fits, strict=True)


def alone(experiment: Experiment) -> dict[str, Fit]:
    """Each silo fits its personal model with no shared track."""
    return dict(fit_each(experiment.task, experiment.tables, experiment.context, None))


def pooled(experiment: Experiment) -> dict[str, Fit]:
    """One personal model on all silos' rows."""
    task, tables = experiment.task, experiment.tables
    return dict.fromkeys(tables, task.fit(task.concatenate(tables.values()), experiment.context, None, None))


def published(experiment: Experiment) -> dict[str, Fit]:
    """The task's own method, with no clipping and no noise."""
    return dict(fit_each(experiment.task, experiment.tables, experiment.context, experiment.train_shared()))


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
