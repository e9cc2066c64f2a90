"""The gain from joining, on out-of-fold predictions.

A personal model is one set of learners for each fold, so every row can be held out with no second fit of it.
The shared model has learnt from those rows too, which would flatter it. So each unit's own influence
is taken out of its rows' scores.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from fedkg.task.base import Task
from fedkg.task.tabular.columns import Objective
from fedkg.task.tabular.common.objectives import Array, expected
from fedkg.task.tabular.common.scales import TARGET_MOMENTS
from fedkg.task.tabular.data.declared import shared_rows, targets
from fedkg.task.tabular.data.table import RowTable
from fedkg.task.tabular.personal.learners import FOLDS
from fedkg.task.tabular.personal.metrics import METRICS, score
from fedkg.task.tabular.personal.model import TabularModel, folds_of
from fedkg.task.tabular.report import METRIC_MEANINGS
from fedkg.task.trial import Joined, Outcomes, Trial

_MIN_ROWS = 30
_FLATTERED = " The shared network has seen these rows, under noise, so the gain on new rows may be smaller."


def trial(task: Task, table: RowTable, joined: Joined) -> Trial:
    model: TabularModel = joined.model
    objective, target = model.metadata.declaration.objective, targets(table, model.metadata.declaration)
    table, target = table.select(~np.isnan(target)), target[~np.isnan(target)]
    parts, explanation = [], f"Each quarter of the users is held out in turn. {METRIC_MEANINGS[objective]}"
    if len(table) >= _MIN_ROWS:
        own: Any = model.alone or task.fit(table, joined.context, None, None).model
        features, folds, (mean, deviation) = (
            model.features(table),
            folds_of(table),
            model.metadata.target_moments,
        )
        scores = model.scores(table, features, folds)
        if joined.took_part:
            influence = _own_influence(joined, table, target)
            scores -= 0 if influence is None else influence
            explanation += _FLATTERED * (influence is None)
        ours, alone = mean + deviation * expected(objective, scores), own.expected(table, features, folds)
        truth = np.column_stack([target, folds])
        parts = [Outcomes(name="all rows", unit=table.unit.codes, truth=truth, joined=ours, alone=alone)]
    return Trial(
        metric=METRICS[objective],
        meaning="the skill in ranking rows" if objective == "binary" else "the prediction error",
        higher_is_better=objective == "binary",
        explanation=explanation,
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
