"""The bins and scales of the shared columns, which the first stage releases."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedkg.task.tabular.columns import LARGEST_NUMBER
from fedkg.task.tabular.common.objectives import Array

EDGES, MOMENTS, TARGET_MOMENTS = "scales.edges", "scales.moments", "scales.target"
COUNTS = "scales.counts"
"""The rows in the blank and each bin of each number, then in each category of each text."""
CLASS_COUNTS = "scales.classes"
"""For regression, one count of all rows."""
COUNT_NOISE = "scales.noise"
"""The standard deviation of a count."""
MAX_BINS = 64
NO_EDGE = 2 * LARGEST_NUMBER
"""Fills the edges of a column that has fewer bins than the most."""
STATE_BOUNDS = dict.fromkeys((EDGES, MOMENTS, TARGET_MOMENTS), (-NO_EDGE, NO_EDGE)) | dict.fromkeys(
    (COUNTS, CLASS_COUNTS, COUNT_NOISE), (0, 1e12)
)
_MAX_DEVIATIONS = 5.0


@dataclass(frozen=True)
class Scales:
    edges: Array
    """[numbers, MAX_BINS - 1]"""
    moments: Array
    """[2, numbers]: each column's mean and standard deviation."""
    target_moments: Array
    """The same of a regression target; otherwise 0 and 1."""

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        return cls(*(np.asarray(state[name]) for name in (EDGES, MOMENTS, TARGET_MOMENTS)))

    @cached_property
    def bin_counts(self) -> Array:
        """[numbers]: how many bins are in use."""
        return np.asarray(1 + (self.edges < NO_EDGE).sum(1))

    def bins(self, numbers: Array) -> Array:
        """[rows, numbers]: 0 for a blank, and otherwise from 1 to `MAX_BINS`."""
        return np.asarray((numbers[..., None] >= self.edges).sum(-1) + (numbers == numbers))

    def standardised(self, numbers: Array) -> Array:
        return np.nan_to_num(_standardised(numbers, self.moments))

    def standardised_target(self, target: Array) -> Array:
        return _standardised(target, self.target_moments)


def _standardised(values: Array, moments: Array) -> Array:
    deviations = (values - moments[0]) / np.maximum(moments[1], 1e-30)
    return np.asarray(np.clip(deviations, -_MAX_DEVIATIONS, _MAX_DEVIATIONS))
