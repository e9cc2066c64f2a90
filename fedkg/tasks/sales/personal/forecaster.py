"""A personal model's members and their blend: everything that turns panels into forecasts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.network import forward_numpy, interval_widths
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.common.windows import Windows
from fedkg.tasks.sales.personal.blend import Blend
from fedkg.tasks.sales.personal.calibration import Calibration
from fedkg.tasks.sales.personal.features import Features
from fedkg.tasks.sales.personal.panels import PanelLoader
from fedkg.tasks.sales.personal.splits import ValidationSplit
from fedkg.tasks.sales.personal.trees import Trees
from fedkg.tasks.sales.personal.uncertainty import INTERVAL, Uncertainty


@dataclass(frozen=True)
class Forecaster:
    features: Features
    weights: Mapping[str, Array]
    """The student's."""
    calibration: Calibration
    trees: Trees | None = None
    blend: Blend = field(default_factory=Blend)
    uncertainty: Uncertainty = field(default_factory=Uncertainty)

    @property
    def schema(self) -> FeatureSchema:
        return self.features.schema

    @property
    def unused_columns(self) -> list[str]:
        """The known-ahead columns whose effect no member has learnt."""
        return [] if self.trees and self.trees.spare else [column.name for column in self.features.spare]

    def windows(self, split: ValidationSplit) -> Windows:
        return split.windows(PanelLoader(split.table, self.features.columns), self.features.windows)

    def members(self, windows: Windows, factors: Array) -> Array:
        """Forecasts in units of the scale, given the student's `factors`. [members, windows, leads]"""
        student = self.calibration.forecast(factors, windows)
        if self.features.peers is None:
            return np.asarray(student[None])
        trees = self.trees.predict(windows) if self.trees else student
        return np.stack([student, trees, windows["own_shape"], windows["group_shape"]])

    def distribution(self, windows: Windows) -> Array:
        """The forecast, and its lower and upper width, in units of sales. [3, windows, leads]"""
        factors = forward_numpy(self.weights, windows)
        members = self.members(windows, factors)
        forecast = self.blend.forecast(members, windows)
        disagreement = members.std(axis=0)
        # The student's widths are relative to its baseline.
        members = np.stack([windows["baseline"], *members[1:]])
        widths = np.moveaxis(interval_widths(factors, self.blend.forecast(members, windows)), -1, 0)
        widths = np.hypot(widths, disagreement * (widths > 0))
        if factors_by_group := self.uncertainty.factors:
            widths *= factors_by_group.of(windows)
        # Nothing was learnt or calibrated past the horizon, so there intervals widen like a random walk's.
        growth = np.sqrt(np.maximum(np.arange(1, forecast.shape[1] + 1) / self.schema.horizon, 1))
        return np.asarray(np.stack([forecast, *(growth * widths)]) * windows["scale"][:, None])

    def predict(self, windows: Windows) -> Array:
        """Forecast, lower and upper bound, in units of sales. [3, windows, leads]"""
        values = self.distribution(windows)
        return np.concatenate([values[:1], self.uncertainty.quantiles(values[0], values[1:], INTERVAL)])
