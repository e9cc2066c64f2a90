"""The gain from joining, on out-of-fold predictions.

A personal model is one set of learners for each fold, so every row can be held out with no second fit of it.
"""

from typing import Any

import numpy as np

from fedkg.task.base import Task
from fedkg.task.context import Context
from fedkg.task.tabular.data.declared import targets
from fedkg.task.tabular.data.table import RowTable
from fedkg.task.tabular.personal.metrics import METRICS, score
from fedkg.task.tabular.personal.model import TabularModel, folds_of
from fedkg.task.tabular.report import METRIC_MEANINGS
from fedkg.task.trial import Outcomes, Trial

_MIN_ROWS = 30


def trial(task: Task, table: RowTable, context: Context, model: TabularModel) -> Trial:
    objective, target = model.metadata.declaration.objective, targets(table, model.metadata.declaration)
    table, target = table.select(~np.isnan(target)), target[~np.isnan(target)]
    parts = []
    if len(table) >= _MIN_ROWS:
        own: Any = model.alone or task.fit(table, context, None, None).model
        features, folds = model.features(table), folds_of(table)
        joined, alone = (each.expected(table, features, folds) for each in (model, own))
        parts = [Outcomes(name="all rows", unit=table.unit.codes, truth=target, joined=joined, alone=alone)]
    return Trial(
        metric=METRICS[objective],
        meaning="the skill in ranking rows" if objective == "binary" else "the prediction error",
        higher_is_better=objective == "binary",
        explanation="Each quarter of the users is held out in turn. " + METRIC_MEANINGS[objective],
        score=lambda truth, answers: score(objective, answers, truth),
        parts=parts,
    )
