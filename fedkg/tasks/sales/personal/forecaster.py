"""A student, its teacher and what validation chose: everything that turns windows into forecasts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fedkg.tasks.sales.common import network
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.seasonal_profile import NO_PRIOR, Prior
from fedkg.tasks.sales.common.series import Layout
from fedkg.tasks.sales.common.teacher import Teacher
from fedkg.tasks.sales.common.windows import Windows
from fedkg.tasks.sales.personal.calibration import Choices

# The teacher's factor carries the releases' noise, and effects that a silo's own columns may explain already.
_TEMPERATURE = 2

View: TypeAlias = Callable[[Layout, Prior], Windows]
"""Gives the same origins' windows for any layout and prior."""


def look(view: View, layout: Layout, teacher: Teacher | None) -> Windows:
    """The student's windows with `soft` labels, and the teacher's own forecasts as `shared`.

    A soft label is the teacher's softened factor on the student's baseline. The teacher's own baseline
    would teach the student to ignore the columns that only its silo has. With no teacher the factor is 1.
    """
    if teacher is None:
        seen = view(layout, NO_PRIOR)
        return seen | {"soft": seen["baseline"]}
    seen = view(layout, teacher.prior)
    shared = seen if teacher.layout.columns == layout.columns else view(teacher.layout, teacher.prior)
    factor = network.run(teacher.weights, shared)[..., 0]
    forecast = factor * shared["baseline"] * shared["scale"][:, None]
    return seen | {"soft": factor ** (1 / _TEMPERATURE) * seen["baseline"], "shared": forecast}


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
        factors = network.run(self.weights, seen)
        forecast = self.choices.forecast(factors, seen)
        # Nothing was learnt or calibrated past the horizon, so there intervals widen like a random walk's.
        beyond = np.sqrt(np.maximum(np.arange(1, forecast.shape[1] + 1) / self.layout.horizon, 1))[:, None]
        reach = self.choices.stretch * beyond * network.reach(factors, seen["baseline"][..., None])
        bounds = np.maximum(forecast - reach[..., 0], 0), forecast + reach[..., 1]
        return np.asarray(np.stack([forecast, *bounds]) * seen["scale"][:, None])
