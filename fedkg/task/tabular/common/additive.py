"""The default shared model: a generalised additive model, with one weight for each bin and category."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkg.task.tabular.columns import Declaration
from fedkg.task.tabular.common.objectives import Array, constant_scores
from fedkg.task.tabular.common.scales import CLASS_COUNTS, MAX_BINS, Scales
from fedkg.task.units import Rows

WEIGHTS = "additive.weights"
"""[terms, outputs]: the intercept, each number's blank and bins, then each text's categories."""
LEVERAGE = "additive.leverage"
"""Like the weights: how far each moved for one unit of its gradient. Only the measured gain reads it."""


@dataclass(frozen=True)
class Terms:
    """Which weights a row adds up."""

    scales: Scales
    starts: Array
    """Of the intercept, of each column, then the end."""

    @classmethod
    def of(cls, declaration: Declaration, state: Mapping[str, Any]) -> "Terms":
        return cls(Scales.from_state(state), term_starts(declaration))

    def index(self, rows: Rows) -> Array:
        """[rows, 1 + columns]"""
        numbers = rows["numbers"]
        parts = np.zeros((len(numbers), 1), int), self.scales.bins(numbers), rows["categories"]
        return np.asarray(np.concatenate(parts, axis=1) + self.starts[:-1])


def term_starts(declaration: Declaration) -> Array:
    texts = (column.categories for column in declaration.texts)
    return np.cumsum([0, 1, *[MAX_BINS + 1] * len(declaration.numbers), *texts])


def base_scores(declaration: Declaration, state: Mapping[str, Any]) -> Array:
    """[outputs]: what the weights are added to, so that training starts from the classes' shares."""
    return constant_scores(declaration.objective, np.maximum(np.asarray(state[CLASS_COUNTS]), 0))


def additive_scores(declaration: Declaration, state: Mapping[str, Any], index: Array) -> Array:
    weights = np.asarray(state[WEIGHTS], float)
    return np.asarray(sum((weights[column] for column in index.T), base_scores(declaration, state)))
