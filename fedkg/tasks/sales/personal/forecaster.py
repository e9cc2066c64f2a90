"""A student, its teacher and its calibration: everything that turns windows into forecasts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.network import forward_numpy, interval_widths
from fedkg.tasks.sales.common.seasonal_profile import NO_PRIOR, Prior
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.common.teacher import Teacher
from fedkg.tasks.sales.common.windows import Windows
from fedkg.tasks.sales.personal.calibration import Calibration

# Tuned. The teacher's factor carries privacy noise, and effects that a silo's own columns may explain.
_TEMPERATURE = 2

WindowBuilder: TypeAlias = Callable[[FeatureSchema, Prior], Windows]
"""Builds the same origins' windows for any schema and prior."""


def student_windows(build: WindowBuilder, schema: FeatureSchema, teacher: Teacher | None) -> Windows:
    """The student's windows, with a `soft_label` and the `teacher_forecast`.

    A soft label is the teacher's softened factor on the student's baseline. The teacher's own baseline
    would teach the student to ignore the columns that only its silo has. With no teacher the factor is 1.
    """
    windows = build(schema, teacher.prior if teacher else NO_PRIOR)
    if teacher is None:
        return windows | {"soft_label": windows["baseline"]}
    shared = windows if teacher.schema.columns == schema.columns else build(teacher.schema, teacher.prior)
    factor = forward_numpy(teacher.weights, shared)[..., 0]
    return windows | {
        "soft_label": factor ** (1 / _TEMPERATURE) * windows["baseline"],
        "teacher_forecast": factor * shared["baseline"] * shared["scale"][:, None],
    }


@dataclass(frozen=True)
class Forecaster:
    schema: FeatureSchema
    weights: Mapping[str, Array]
    teacher: Teacher | None
    calibration: Calibration

    def windows(self, build: WindowBuilder) -> Windows:
        return student_windows(build, self.schema, self.teacher)

    def predict(self, windows: Windows) -> Array:
        """Forecast, lower and upper bound, in units of sales. [3, windows, leads]"""
        factors = forward_numpy(self.weights, windows)
        forecast = self.calibration.forecast(factors, windows)
        # Nothing was learnt or calibrated past the horizon, so there intervals widen like a random walk's.
        growth = np.sqrt(np.maximum(np.arange(1, forecast.shape[1] + 1) / self.schema.horizon, 1))[:, None]
        widths = self.calibration.stretch * growth * interval_widths(factors, windows["baseline"])
        bounds = np.maximum(forecast - widths[..., 0], 0), forecast + widths[..., 1]
        return np.asarray(np.stack([forecast, *bounds]) * windows["scale"][:, None])
