"""Fits a personal model: the shared score, corrected on all of the silo's columns and calibrated there."""

import math
from dataclasses import replace

import numpy as np

from fedkg.task.model import Comparison, Fit
from fedkg.task.stage import COORDINATOR_ONLY, State
from fedkg.task.tabular.columns import Declaration
from fedkg.task.tabular.common.objectives import Array, constant_scores, expected, losses
from fedkg.task.tabular.data.declared import targets
from fedkg.task.tabular.data.table import RowTable
from fedkg.task.tabular.personal.learners import FOLDS, Problem, fit_linear, fit_stacking, fit_trees
from fedkg.task.tabular.personal.metrics import METRICS, row_losses, score
from fedkg.task.tabular.personal.model import Metadata, Predictor, TabularModel, folds_of
from fedkg.task.tabular.personal.schema import fit_columns, own_inputs


def fit(
    task: Predictor,
    declaration: Declaration,
    table: RowTable,
    seed: int,
    state: State | None,
    previous: TabularModel | None = None,
    *,
    personalise: bool = True,
) -> Fit:
    """Every score is out of fold. Unless `personalise`, the model is the shared one as it is."""
    objective, target = declaration.objective, targets(table, declaration)
    table, target = table.select(~np.isnan(target)), target[~np.isnan(target)]
    model = _shared_only(task, declaration, table, target, seed, state)
    mean, deviation = model.metadata.target_moments
    features, fold, standardised = model.features(table), folds_of(table), (target - mean) / deviation
    inputs, shared = (
        own_inputs(model.metadata.own_columns, table, features),
        model.shared_scores(table, features),
    )
    model = replace(model, linear=np.zeros((FOLDS, inputs.for_linear.shape[1], declaration.outputs)))
    counts = np.bincount(
        target.astype(int) if objective != "regression" else [], None, max(declaration.outputs, 2)
    )
    constant = constant_scores(objective, counts)
    scores = {"constant": np.zeros_like(shared) + constant} | ({"shared": shared} if state else {})
    scores["personal"] = shared
    if personalise and len(table):
        base = shared if state else scores["constant"]
        [slope], bias = fit_stacking(objective, base[None], standardised, np.ones(1))
        start = slope * base + bias
        problem = Problem(objective=objective, inputs=inputs, target=standardised, start=start, fold=fold)
        model = replace(model, linear=fit_linear(problem), trees=fit_trees(problem, seed))
        parts = np.concatenate([start[None], model.corrections(inputs, fold)])
        weights, shift = fit_stacking(objective, parts, standardised, np.array([1, 0.5, 0.5]))
        scores["personal"] = np.tensordot(weights, parts, 1) + shift
        bias = weights[0] * (bias if state else slope * constant + bias) + shift
        chosen = {"weights": (weights[0] * slope * bool(state), *weights[1:]), "bias": tuple(bias)}
        metadata = Metadata.parse(dict(model.metadata) | chosen)
        model = replace(model, metadata=metadata, trees=model.trees if weights[2] else ())
    predicted = {name: mean + deviation * expected(objective, each) for name, each in scores.items()}
    weighed = zip(("shared_weight", "linear_weight", "trees_weight"), model.metadata.weights, strict=True)
    loss = losses(objective, scores["personal"], standardised).mean() if len(table) else math.nan
    return Fit(
        model=model,
        metric=METRICS[objective],
        scores={name: score(objective, each, target) for name, each in predicted.items()},
        comparison=_compare(model, previous, table, predicted["personal"], target),
        metrics=dict(weighed) | {"validation_loss": loss},
    )


def _shared_only(
    task: Predictor, declaration: Declaration, table: RowTable, target: Array, seed: int, state: State | None
) -> TabularModel:
    own = fit_columns(table, declaration.target)
    kinds = {name: each.kind for each in declaration.shared if (name := table.find(each.name))}
    kinds |= {each.name: each.kind for each in own}
    regression = declaration.objective == "regression" and len(target)
    metadata = Metadata(
        declaration=declaration,
        seed=seed,
        kinds=kinds,
        titles={name: title for name, title in table.options.columns.items() if name in (*kinds, "unit_id")},
        own_columns=own,
        target_moments=(target.mean(), target.std() or 1) if regression else (0, 1),
    )
    public = {n: t.numpy() for n, t in (state or {}).items() if not n.startswith(COORDINATOR_ONLY)}
    return TabularModel(task, metadata, public, np.zeros(0), ())


def _compare(
    model: TabularModel, previous: TabularModel | None, table: RowTable, predicted: Array, target: Array
) -> Comparison | None:
    """On the same rows and folds. A model of another target, or of columns that are gone, is replaced."""
    if previous is None or not len(table) or not all(map(table.find, previous.metadata.kinds)):
        return None
    new, old = model.metadata.declaration, previous.metadata.declaration
    if (new.target, new.objective, new.classes) != (old.target, old.objective, old.classes):
        return None
    earlier = previous.expected(table, previous.features(table), folds_of(table))
    ours, theirs = (row_losses(new.objective, each, target) for each in (predicted, earlier))
    by_unit = np.bincount(table.unit.codes, ours - theirs - (ours - theirs).mean())
    return Comparison(
        metric="squared error" if new.objective == "regression" else "log loss",
        new=float(ours.mean()),
        previous=float(theirs.mean()),
        # Two standard errors of the difference, clustered by unit.
        margin=2 * float(np.linalg.norm(by_unit)) / len(table),
        higher_is_better=False,
    )
