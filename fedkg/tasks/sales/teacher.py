"""What the shared track has learnt, in the form that a silo uses it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fedkg.tasks.sales import network
from fedkg.tasks.sales.periods import Array
from fedkg.tasks.sales.series import Layout, Series
from fedkg.tasks.sales.spec import PROFILE, TEACHER
from fedkg.tasks.sales.windows import Windows, windows

SIZE = network.Size(channels=4, hidden=12, outputs=1)
PRIOR = f"{PROFILE}.prior"


def blank_series(layout: Layout) -> Series:
    """A series with no data, from which to read the shapes that a layout gives."""
    return layout.series(np.zeros(1, np.int32), np.full(1, np.nan), {})


def blank_window(layout: Layout, leads: int) -> Windows:
    return windows(blank_series(layout), layout, np.zeros(0), np.ones(1, int), leads)


def under(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Array]:
    return {
        k.removeprefix(f"{prefix}."): np.asarray(v) for k, v in tensors.items() if k.startswith(f"{prefix}.")
    }


@dataclass(frozen=True)
class Teacher:
    layout: Layout
    prior: Array
    weights: Mapping[str, Array]

    @classmethod
    def of(cls, layout: Layout, state: Mapping[str, Any]) -> Self:
        return cls(layout, np.asarray(state[PRIOR]), under(TEACHER, state))

    def tensors(self) -> dict[str, Array]:
        return {PRIOR: self.prior} | {f"{TEACHER}.{name}": values for name, values in self.weights.items()}

    def forecast(self, seen: Windows) -> Array:
        """In units of sales, from windows of the teacher's own layout."""
        return np.asarray(network.run(self.weights, seen)[..., 0] * seen["baseline"] * seen["scale"][:, None])
