"""A student, its teacher and what validation chose: everything that turns windows into forecasts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from pydantic import Field

from fedkg import settings as base
from fedkg.tasks.sales import network
from fedkg.tasks.sales.periods import Array
from fedkg.tasks.sales.series import Layout
from fedkg.tasks.sales.teacher import Teacher
from fedkg.tasks.sales.windows import Windows

View: TypeAlias = Callable[[Layout, Array], Windows]
"""Gives the same origins' windows for any layout and prior."""


class Choices(base.Settings):
    output: int = Field(default=0, ge=0, lt=len(network.MIXES))
    """Which of the student's outputs, and so which mix of true and soft labels."""
    lean: float = Field(default=0.5, ge=0, le=1)
    """The soft label's own weight in the forecast. A student never sees the seasons that its silo lacks."""
    stretch: float = Field(default=1, gt=0)
    """The factor on the interval's reach that covered 80% of validation sales."""

    def forecast(self, factors: Any, seen: Mapping[str, Any]) -> Any:
        """In units of each window's scale, from arrays or tensors."""
        own = factors[..., self.output] * seen["baseline"]
        return own + self.lean * (seen["soft"] - own)


def look(view: View, layout: Layout, teacher: Teacher | None) -> Windows:
    """The student's windows with `soft` labels: the teacher's forecasts, or without one the baseline."""
    if teacher is None:
        seen = view(layout, np.zeros(0, np.float32))
        return seen | {"soft": seen["baseline"]}
    seen = view(layout, teacher.prior)
    same = teacher.layout.columns == layout.columns
    taught = teacher.forecast(seen if same else view(teacher.layout, teacher.prior))
    # The teacher may lack the column that says that a shop is closed.
    soft = np.where(seen["baseline"] > 0, taught / np.where(seen["scale"] > 0, seen["scale"], 1)[:, None], 0)
    return seen | {"soft": np.where(seen["scale"][:, None] > 0, soft, seen["baseline"]).astype(np.float32)}


@dataclass(frozen=True)
class Forecaster:
    layout: Layout
    weights: Mapping[str, Array]
    teacher: Teacher | None
    choices: Choices

    def look(self, view: View) -> Windows:
        return look(view, self.layout, self.teacher)

    def predict(self, seen: Windows) -> Array:
        """[3, windows, leads]: forecast, lower and upper, in units of sales."""
        return np.asarray(answer(self.choices, network.run(self.weights, seen), seen, self.layout.horizon))


def answer(choices: Choices, factors: Array, seen: Windows, horizon: int) -> Array:
    forecast = choices.forecast(factors, seen)
    # Nothing was learnt or calibrated past the horizon, so there the interval widens like a random walk's.
    beyond = np.sqrt(np.maximum(np.arange(1, forecast.shape[1] + 1) / horizon, 1))[:, None]
    down, up = np.moveaxis(
        choices.stretch * beyond * network.reach(factors, seen["baseline"][..., None]), -1, 0
    )
    return np.asarray(
        np.stack([forecast, np.maximum(forecast - down, 0), forecast + up]) * seen["scale"][:, None]
    )
