"""What the shared track has learnt: the seasonal profile's prior, and the teacher's weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.seasonal_profile import Prior
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.config import PRIOR_MEAN, PRIOR_STD_FACTOR, TEACHER

_MAX_RELAXATION = 0.3  # Tuned.


def add_prefix(prefix: str, weights: Mapping[str, Array]) -> dict[str, Array]:
    return {f"{prefix}.{name}": values for name, values in weights.items()}


def strip_prefix(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Array]:
    """Only the tensors that have the prefix."""
    return {k[len(prefix) + 1 :]: np.asarray(v) for k, v in tensors.items() if k.startswith(f"{prefix}.")}


@dataclass(frozen=True)
class Teacher:
    schema: FeatureSchema
    prior: Prior
    weights: Mapping[str, Array]

    @classmethod
    def from_state(cls, schema: FeatureSchema, state: Mapping[str, Any]) -> Self:
        prior = Prior(np.asarray(state[PRIOR_MEAN]), float(state[PRIOR_STD_FACTOR][0]))
        return cls(schema, prior, strip_prefix(TEACHER, state))

    def to_state(self) -> dict[str, Array]:
        prior = {PRIOR_MEAN: self.prior.mean, PRIOR_STD_FACTOR: np.array([self.prior.std_factor], np.float32)}
        return prior | add_prefix(TEACHER, self.weights)

    def relaxed_for(self, years: float) -> Self:
        """With a weaker prior for a silo with over a year of history, which may well differ from the mean."""
        relaxation = _MAX_RELAXATION * float(np.clip(years - 1, 0, 1))
        # Rounded as it will be saved, so that a loaded model forecasts the same.
        std_factor = float(np.float32((1 - relaxation) * self.prior.std_factor + relaxation))
        return replace(self, prior=Prior((1 - relaxation) * self.prior.mean, std_factor))
