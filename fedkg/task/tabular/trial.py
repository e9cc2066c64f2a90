"""The gain from joining, on out-of-fold predictions.

A personal model is one set of learners for each fold, so every row can be held out with no second fit of it.
An additive shared model has learnt from those rows too, which would flatter it, so each unit's own influence
is taken out of its rows' scores. A network's cannot be, and only the units that it never reads are scored.
"""

import math
from functools import partial

import numpy as np

from fedkg.task.tabular.columns import Objective
from fedkg.task.tabular.common.objectives import Array, expected
from fedkg.task.tabular.common.scales import TARGET_MOMENTS
from fedkg.task.tabular.common.shared_model import is_held_out
from fedkg.task.tabular.data.declared import shared_rows, targets
from fedkg.task.tabular.data.table import RowTable
from fedkg.task.tabular.personal.fitting import out_of_fold
from fedkg.task.tabular.personal.learners import FOLDS
from fedkg.task.tabular.personal.metrics import METRICS, score
from fedkg.task.tabular.personal.model import TabularModel, folds_of
from fedkg.task.tabular.report import METRIC_MEANINGS
from fedkg.task.trial import Joined, Outcomes, Trial

_MIN_ROWS = 30


def trial(table: RowTable, joined: Joined) -> Trial:
    model: TabularModel = joined.model
    objective, target = model.metadata.declaration.objective, targets(table, model.metadata.declaration)
    table, target = table.select(~np.isnan(target)), target[~np.isnan(target)]
    parts, held_out = [], "Each quarter of the users is held out in turn."
    if len(table) >= _MIN_ROWS:
        (ours, alone), scored = out_of_fold(model, table, target), np.ones(len(table), bool)
        if joined.took_part and (influence := _own_influence(joined, table, target)) is not None:
            ours = ours - influence
        elif joined.took_part:
            scored = table.unit.map(is_held_out, False, bool)
            held_out = "They are those of one user in eight, whom the shared network never reads."
        mean, deviation = model.metadata.target_moments
        ours, alone = (mean + deviation * expected(objective, each) for each in (ours, alone))
        truth = np.column_stack([target, folds_of(table)])
        whole = Outcomes(name="all rows", unit=table.unit.codes, truth=truth, joined=ours, alone=alone)
        parts = [whole.where(whole.name, scored)] if scored.sum() >= _MIN_ROWS else []
    return Trial(
        metric=METRICS[objective],
        meaning="the skill in ranking rows" if objective == "binary" else "the prediction error",
        higher_is_better=objective == "binary",
        explanation=f"{held_out} {METRIC_MEANINGS[objective]}",
        score=partial(_score, objective),
        parts=parts,
    )


def _score(objective: Objective, truth: Array, answers: Array) -> float:
    """AUC is taken within each fold. Pooled, it would count the folds' different intercepts as errors."""
    target, fold = truth.T
    if objective != "binary":
        return score(objective, answers, target)
    aucs = np.array([score(objective, answers[fold == at], target[fold == at]) for at in range(FOLDS)])
    return float(np.nanmean(aucs)) if np.isfinite(aucs).any() else math.nan


def _own_influence(joined: Joined, table: RowTable, target: Array) -> Array | None:
    """On the personal model's scores, through the shared model's."""
    metadata = joined.model.metadata
    rows = shared_rows(table, metadata.declaration) | {
        "target": target.clip(*metadata.declaration.target_range)
    }
    found = joined.model.task.shared_model(metadata.declaration).own_influence(
        joined.state, rows, table.unit.codes
    )
    scale = float(joined.state[TARGET_MOMENTS][1]) / metadata.target_moments[1]
    return (
        None
        if found is None
        else np.asarray(found * scale * metadata.weights[0] * (1 - metadata.alone_weight))
    )
