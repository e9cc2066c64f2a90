"""Two ways to correct a starting score with a silo's own columns, and the stacking that weighs them.

Each learner is fitted once for each fold, without that fold's rows, and gives [rows, outputs] corrections.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize

from fedkg.task.tabular.columns import Objective
from fedkg.task.tabular.common.objectives import Array, expected, losses, observed
from fedkg.task.tabular.personal.schema import OwnInputs

FOLDS = 4
# L2 penalties on the summed loss, from the strongest. The search stops when validation gets worse.
_PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1)
# Tuned.
_TREES = {
    "learning_rate": 0.08,
    "num_leaves": 6,
    "min_data_in_leaf": 5,
    "lambda_l2": 1.0,
    "feature_fraction": 0.4,
    # One category against the rest. Splits into two sets of categories overfit a small silo.
    "max_cat_to_onehot": 2000,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}
_MAX_TREES, _PATIENCE = 1000, 15
_ROWS_PER_THREAD = 100_000
# How firmly stacking keeps to its default weights, as a penalty on the summed loss.
_STACKING_PENALTY = 10.0


@dataclass(frozen=True, kw_only=True)
class Problem:
    objective: Objective
    inputs: OwnInputs
    target: Array
    start: Array
    """[rows, outputs]: the scores to correct."""
    unit: Array
    fold: Array


def _minimise(function: Callable[[Array], tuple[float, Array]], first: Array, bounds: Any = None) -> Array:
    options = {"maxiter": 100, "ftol": 1e-6}
    return np.asarray(
        minimize(function, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    )


def _loss_and_residuals(objective: Objective, scores: Array, target: Array) -> tuple[float, Array]:
    residuals = expected(objective, scores) - observed(objective, target, scores.shape[1])
    return float(losses(objective, scores, target).sum()), residuals


def fit_linear(problem: Problem) -> Array:
    """[folds, inputs, outputs]: ridge-penalised weights, with the penalty that validates best."""
    inputs, best_loss = problem.inputs.for_linear, np.inf
    best = np.zeros((FOLDS, inputs.shape[1], problem.start.shape[1]))
    for penalty in _PENALTIES:
        weights = np.array([_ridge(problem, problem.fold != at, penalty, best[at]) for at in range(FOLDS)])
        scores = problem.start.copy()
        for at in range(FOLDS):
            scores[problem.fold == at] += inputs[problem.fold == at] @ weights[at]
        if (loss := losses(problem.objective, scores, problem.target).sum()) >= best_loss:
            break
        best, best_loss = weights, loss
    return best


def _ridge(problem: Problem, rows: Array, penalty: float, first: Array) -> Array:
    inputs, start, target = problem.inputs.for_linear[rows], problem.start[rows], problem.target[rows]
    transposed = inputs.T
    # Jacobi preconditioning, since indicators differ widely in how often they are set.
    scale = (0.2 * inputs.power(2).sum(0)[:, None] + penalty) ** -0.5

    def penalised(flat: Array) -> tuple[float, Array]:
        weights = flat.reshape(first.shape) * scale
        loss, residuals = _loss_and_residuals(problem.objective, start + inputs @ weights, target)
        gradient = transposed @ residuals + penalty * weights
        return loss + penalty / 2 * np.square(weights).sum(), (gradient * scale).ravel()

    return np.asarray(_minimise(penalised, (first / scale).ravel()).reshape(first.shape) * scale)


def fit_trees(problem: Problem, seed: int) -> tuple[Any, ...]:
    """A LightGBM booster for each fold, with the one number of trees that validates best."""
    import lightgbm

    inputs, outputs = problem.inputs, problem.start.shape[1]
    if not inputs.for_trees.shape[1] or np.bincount(problem.fold, minlength=FOLDS).min() < 10:
        return ()
    options = _TREES | {
        "objective": problem.objective,
        "num_class": outputs,
        "seed": seed % 2**31,
        "num_threads": 1 if len(problem.target) < _ROWS_PER_THREAD else 0,
    }
    start = problem.start if outputs > 1 else problem.start[:, 0]
    data = lightgbm.Dataset(
        inputs.for_trees, problem.target, init_score=start, categorical_feature=inputs.categorical
    )
    folds = [(np.flatnonzero(problem.fold != at), np.flatnonzero(problem.fold == at)) for at in range(FOLDS)]
    stopping = lightgbm.early_stopping(_PATIENCE, verbose=False)
    result: Any = lightgbm.cv(options, data, _MAX_TREES, folds, callbacks=[stopping], return_cvbooster=True)
    # Through text, which leaves out the trees after the best, and the training rows.
    return tuple(load_trees(booster.model_to_string()) for booster in result["cvbooster"].boosters)


def load_trees(text: str) -> Any:
    import lightgbm

    return lightgbm.Booster(model_str=text)


def fit_stacking(objective: Objective, parts: Array, target: Array, default: Array) -> tuple[Array, Array]:
    """Weights of at least 0 for [parts, rows, outputs] scores, and an [outputs] bias. With one part, this
    is Platt scaling.
    """
    count, outputs = len(parts), parts.shape[2]
    prior = np.r_[default, np.zeros(outputs)]
    penalty = np.r_[np.full(count, _STACKING_PENALTY), np.ones(outputs)]

    def penalised(flat: Array) -> tuple[float, Array]:
        scores = np.tensordot(flat[:count], parts, 1) + flat[count:]
        loss, residuals = _loss_and_residuals(objective, scores, target)
        gradient = np.r_[np.tensordot(parts, residuals, 2), residuals.sum(0)]
        return loss + penalty @ np.square(flat - prior) / 2, gradient + penalty * (flat - prior)

    fitted = _minimise(penalised, prior, [(0, None)] * count + [(None, None)] * outputs)
    return fitted[:count], fitted[count:]
