"""Fits a personal model: the shared score, corrected on all of the silo's columns and calibrated there."""

import math
from dataclasses import replace

import numpy as np

from fedkg.task.model import Comparison, Fit
from fedkg.task.stage import COORDINATOR_ONLY, State
from fedkg.task.tabular.columns import Declaration
from fedkg.task.tabular.common.objectives import Array, constant_scores, expected, losses
from fedkg.task.tabular.common.scales import CLASS_COUNTS
from fedkg.task.tabular.data.declared import targets
from fedkg.task.tabular.data.table import RowTable
from fedkg.task.tabular.personal.learners import FOLDS, Problem, fit_linear, fit_stacking, fit_trees
from fedkg.task.tabular.personal.metrics import METRICS, row_losses, score, standard_error
from fedkg.task.tabular.personal.model import Metadata, Predictor, TabularModel, folds_of
from fedkg.task.tabular.personal.schema import fit_columns, own_inputs

# In standard errors: how much better the corrected scores must validate than the shared model's.
_REQUIRED_GAIN = 1.5
_MIN_ALONE_WEIGHT, _MAX_ALONE_WEIGHT = 0.05, 0.5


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
    """The learners' part in every score is out of fold. Unless `personalise`, there is no such part."""
    objective, target = declaration.objective, targets(table, declaration)
    table, target = table.select(~np.isnan(target)), target[~np.isnan(target)]
    model = _shared_only(task, declaration, table, target, seed, state)
    (mean, deviation), features = model.metadata.target_moments, model.features(table)
    problem, constant = _problem(model, table, features, target), _constant(declaration, target)
    model = replace(model, linear=np.zeros((FOLDS, problem.inputs.for_linear.shape[1], declaration.outputs)))
    scores = {"constant": np.zeros_like(problem.start) + constant} | (
        {"shared": problem.start} if state else {}
    )
    scores["personal"] = problem.start
    if personalise and len(table):
        model, scores["personal"] = _blended(model, problem)
    predicted = {name: mean + deviation * expected(objective, each) for name, each in scores.items()}
    weights = zip(("shared_weight", "linear_weight", "trees_weight"), model.metadata.weights, strict=True)
    loss = losses(objective, scores["personal"], problem.target).mean() if len(table) else math.nan
    return Fit(
        model=model,
        metric=METRICS[objective],
        scores={name: score(objective, each, target) for name, each in predicted.items()},
        comparison=_compare(model, previous, table, predicted["personal"], target),
        metrics=dict(weights) | {"alone_weight": model.metadata.alone_weight, "validation_loss": loss},
    )


def out_of_fold(model: TabularModel, table: RowTable, target: Array) -> tuple[Array, Array]:
    """The scores of a model that was fitted on this table, and those of one fitted with no shared track."""
    problem = _problem(model, table, model.features(table), target)
    joined = model.stacked(problem.start, problem.inputs, problem.fold)
    alone = (
        model.alone.stacked(0 * joined, problem.inputs, problem.fold)
        if model.alone
        else _alone(model, problem)[1]
    )
    return joined + model.metadata.alone_weight * (alone - joined), alone


def _problem(model: TabularModel, table: RowTable, features: Array, target: Array) -> Problem:
    mean, deviation = model.metadata.target_moments
    return Problem(
        objective=model.metadata.declaration.objective,
        inputs=own_inputs(model.metadata.own_columns, table, features),
        target=(target - mean) / deviation,
        start=model.shared_scores(table, features),
        unit=table.unit.codes,
        fold=folds_of(table),
    )


def _constant(declaration: Declaration, target: Array) -> Array:
    class_counts = (target[:, None] == np.arange(max(declaration.outputs, 2))).sum(0)
    return constant_scores(declaration.objective, class_counts)


def _alone(model: TabularModel, problem: Problem) -> tuple[TabularModel, Array]:
    constant = _constant(model.metadata.declaration, problem.target)
    return _personalised(replace(model, state={}), replace(problem, start=0 * problem.start), constant)


def _blended(model: TabularModel, problem: Problem) -> tuple[TabularModel, Array]:
    """A silo that holds much of the consortium's data also gets a model of its own, weighted by that share.

    Validation cannot choose this weight: the shared model has seen the rows, and so looks better than it is.
    """
    if not model.state:
        return _alone(model, problem)
    share = min((problem.unit.max() + 1) / max(model.state[CLASS_COUNTS].sum(), 1), _MAX_ALONE_WEIGHT)
    model, scores = _personalised(model, problem, np.zeros(1))
    if share < _MIN_ALONE_WEIGHT:
        return model, scores
    own_model, own_scores = _alone(model, problem)
    metadata = model.metadata.model_copy(update={"alone_weight": float(share)})
    return replace(model, metadata=metadata, alone=own_model), scores + share * (own_scores - scores)


def _personalised(model: TabularModel, problem: Problem, offset: Array) -> tuple[TabularModel, Array]:
    """Calibrate the shared scores plus `offset`, correct them, and stack. Gives the validation scores too."""
    objective, target = problem.objective, problem.target
    [slope], shift = fit_stacking(objective, problem.start[None] + offset, target, np.ones(1))
    bias = slope * offset + shift
    problem = replace(problem, start=slope * problem.start + bias)
    model = replace(model, linear=fit_linear(problem), trees=fit_trees(problem, model.metadata.seed))
    parts = np.concatenate([problem.start[None], model.corrections(problem.inputs, problem.fold)])
    weights, shift = fit_stacking(objective, parts, target, np.array([1, 0.5, 0.5]))
    scores = np.tensordot(weights, parts, 1) + shift
    gain = losses(objective, problem.start, target) - losses(objective, scores, target)
    if model.state and gain.mean() <= _REQUIRED_GAIN * standard_error(gain, problem.unit):
        weights, shift, scores = np.array([1.0, 0, 0]), 0 * shift, problem.start
    chosen = {
        "weights": (weights[0] * slope * bool(model.state), *weights[1:]),
        "bias": tuple(weights[0] * bias + shift),
    }
    metadata = Metadata.parse(dict(model.metadata) | chosen)
    return replace(model, metadata=metadata, trees=model.trees if weights[2] else ()), scores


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
    return Comparison(
        metric="squared error" if new.objective == "regression" else "log loss",
        new=float(ours.mean()),
        previous=float(theirs.mean()),
        margin=2 * standard_error(ours - theirs, table.unit.codes),
        higher_is_better=False,
    )
