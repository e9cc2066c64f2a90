"""How predictions are scored. They are [rows, outputs]: probabilities, or numbers on the target's scale."""

import math

import numpy as np

from fedkg.task.tabular.columns import Objective
from fedkg.task.tabular.common.objectives import Array

METRICS: dict[Objective, str] = {"binary": "AUC", "multiclass": "Log loss", "regression": "RMSE"}


def row_losses(objective: Objective, predicted: Array, target: Array) -> Array:
    if objective == "regression":
        return np.asarray(np.square(predicted[:, 0] - target))
    probabilities = np.c_[1 - predicted, predicted] if objective == "binary" else predicted
    return np.asarray(-np.log(probabilities[np.arange(len(target)), target.astype(int)].clip(1e-15)))


def score(objective: Objective, predicted: Array, target: Array) -> float:
    """The objective's metric, or NaN if the rows are too few for it."""
    if objective == "binary":
        return auc(predicted[:, 0], target == 1)
    mean = float(row_losses(objective, predicted, target).mean()) if len(target) else math.nan
    return math.sqrt(mean) if objective == "regression" else mean


def standard_error(values: Array, unit: Array) -> float:
    """Of the rows' mean, clustered by unit."""
    return float(np.linalg.norm(np.bincount(unit, values - values.mean()))) / len(values)


def auc(scores: Array, positive: Array) -> float:
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    if not len(negatives) or not len(positives):
        return math.nan
    beaten = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(beaten.mean() / 2 / len(negatives))
