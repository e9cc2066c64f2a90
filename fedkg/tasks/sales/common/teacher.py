"""What the shared track has learnt, in the form that a silo uses it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedkg.tasks.sales.common import network
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.seasonal_profile import NO_PRIOR, Prior
from fedkg.tasks.sales.common.series import Layout, Series
from fedkg.tasks.sales.common.windows import Windows, windows
from fedkg.tasks.sales.config import PROFILE, TEACHER

SIZE = network.Size(channels=4, hidden=12, outputs=1)
MEAN, SPREAD = f"{PROFILE}.mean", f"{PROFILE}.spread"
_MAX_FADE = 0.3


def blank_series(layout: Layout) -> Series:
    """A series with no data, from which to read the shapes that a layout gives."""
    blank = {"number": np.full(1, np.nan), "text": np.full(1, "", object)}
    cells = {column.name: blank[column.kind] for column in layout.columns}
    return layout.series(np.zeros(1, np.int32), blank["number"], cells)


def blank_window(layout: Layout) -> Windows:
    return windows(blank_series(layout), layout, NO_PRIOR, np.ones(1, int), 1)


def named(prefix: str, weights: Mapping[str, Array]) -> dict[str, Array]:
    return {f"{prefix}.{name}": values for name, values in weights.items()}


def under(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Array]:
    return {
        k.removeprefix(f"{prefix}."): np.asarray(v) for k, v in tensors.items() if k.startswith(f"{prefix}.")
    }


def prior_in(state: Mapping[str, Any]) -> Prior:
    return Prior(np.asarray(state[MEAN]), float(state[SPREAD][0]))


@dataclass(frozen=True)
class Teacher:
    layout: Layout
    prior: Prior
    weights: Mapping[str, Array]

    @classmethod
    def of(cls, layout: Layout, state: Mapping[str, Any]) -> Self:
        return cls(layout, prior_in(state), under(TEACHER, state))

    def for_history_of(self, years: float) -> Self:
        """With a looser prior for a silo that has seen whole years, which may well differ from the mean."""
        fade = _MAX_FADE * float(np.clip(years - 1, 0, 1))
        # Rounded as it will be saved, so that a loaded model forecasts the same.
        spread = float(np.float32((1 - fade) * self.prior.spread + fade))
        return replace(self, prior=Prior((1 - fade) * self.prior.mean, spread))

    def tensors(self) -> dict[str, Array]:
        prior = {MEAN: self.prior.mean, SPREAD: np.array([self.prior.spread], np.float32)}
        return prior | named(TEACHER, self.weights)
