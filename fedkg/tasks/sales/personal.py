"""The personal track: a student on all of a silo's columns, checked on the silo's latest periods."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from fedkg.errors import InputError
from fedkg.tasks.interface import Context, Fit
from fedkg.tasks.sales import network
from fedkg.tasks.sales.forecaster import Choices, Forecaster, answer, look
from fedkg.tasks.sales.model import SalesModel
from fedkg.tasks.sales.own_columns import student_layout, with_closures
from fedkg.tasks.sales.periods import P, Array
from fedkg.tasks.sales.samples import Split
from fedkg.tasks.sales.scores import wape
from fedkg.tasks.sales.series import Layout
from fedkg.tasks.sales.table import SalesTable
from fedkg.tasks.sales.teacher import Teacher
from fedkg.tasks.sales.windows import Windows, take

if TYPE_CHECKING:
    from fedkg.track import State

COVERAGE = 0.8
_LEANS = (0.25, 0.5, 0.75, 1.0)
# Two fits of equal merit differ by about this much, and the newer has seen later data.
_TOLERANCE = 1.005


def load(folder: Path) -> SalesModel:
    return SalesModel.load(folder)


def fit(table: SalesTable, context: Context, state: State | None, previous: SalesModel | None) -> Fit:
    # Imported here so that `load` does not bring torch with it.
    from fedkg.tasks.sales import student

    teacher = None if state is None else Teacher.of(Layout.shared(context.settings), state)
    lessons = Lessons.prepare(table, student_layout([table], context.settings), teacher, context.seed)
    return lessons.conclude(student.train(lessons.training, context.seed), previous)


@dataclass(frozen=True)
class Lessons:
    """A silo's windows with their soft labels."""

    split: Split
    layout: Layout
    teacher: Teacher | None
    training: Windows
    validation: Windows

    @classmethod
    def prepare(cls, table: SalesTable, layout: Layout, teacher: Teacher | None, seed: int) -> Self:
        if table.frequency != layout.frequency:
            raise InputError(f"the job is for {layout.frequency} sales, but these are {table.frequency}")
        layout = with_closures(layout, table)
        split = Split.draw(table, layout, seed)
        seen = look(split.windows, layout, teacher)
        early = seen["origin"] < split.cutoff
        return cls(split, layout, teacher, take(seen, early & seen["known"].any(axis=1)), take(seen, ~early))

    def conclude(self, weights: Mapping[str, Array], previous: SalesModel | None = None) -> Fit:
        """Choose the mix, calibrate the intervals, and compare with the previous model."""
        seen, table = self.validation, self.split.table
        choices = _choose(network.run(weights, seen), seen, self.layout.horizon)
        forecaster = Forecaster(self.layout, weights, self.teacher, choices)
        kinds = {column.name: column.kind for column in self.layout.columns if table.find(column.name)}
        forecasts = {
            "seasonal naive": seen["naive"],
            **({"shared": seen["soft"] * seen["scale"][:, None]} if self.teacher else {}),
            "personal": forecaster.predict(seen)[0],
        }
        scores = {name: wape(seen["sales"], forecast) for name, forecast in forecasts.items()}
        return Fit(
            model=SalesModel(forecaster, kinds, _usual_sales(table)),
            metric="WAPE",
            scores=scores,
            no_worse=previous is None or not scores["personal"] > _TOLERANCE * self._wape_of(previous),
            readings={"soft_label_weight": network.MIXES[choices.output], "teacher_weight": choices.lean},
        )

    def _wape_of(self, model: SalesModel) -> float:
        """Not a number if the model is for another frequency, or there is nothing to validate on."""
        if model.forecaster.layout.frequency != self.layout.frequency:
            return float("nan")
        seen = model.forecaster.look(self.split.latest().windows)
        return wape(seen["sales"], model.forecaster.predict(seen)[0])


def _choose(factors: Array, seen: Windows, horizon: int) -> Choices:
    if not np.nansum(np.abs(seen["sales"])):
        return Choices(lean=1)
    candidates = [Choices(output=i, lean=lean) for i, lean in product(range(len(network.MIXES)), _LEANS)]
    best = min(candidates, key=lambda each: wape(seen["sales"], answer(each, factors, seen, horizon)[0]))
    return Choices(output=best.output, lean=best.lean, stretch=_stretch(best, factors, seen, horizon))


def _stretch(choices: Choices, factors: Array, seen: Windows, horizon: int) -> float:
    """Split conformal calibration: the least factor on the reach that covers enough of validation."""
    forecast = answer(choices, factors, seen, horizon)[0]
    reach = network.reach(factors, seen["baseline"][..., None]) * seen["scale"][:, None, None]
    errors = np.maximum(seen["sales"], 0) - forecast
    there = np.isfinite(errors)
    needed = (np.abs(errors) / (np.where(errors < 0, reach[..., 0], reach[..., 1]) + 1e-30))[there]
    # A few validation figures say little, so they only move the factor part of the way from 1.
    trust = len(needed) / (len(needed) + 20)
    return float(np.clip(np.quantile(needed, COVERAGE), 0.25, 8) ** trust)


def _usual_sales(table: SalesTable) -> tuple[float, float, float]:
    sold = table.sales > 0
    counts = np.bincount(table.owner[sold])
    means = np.bincount(table.owner[sold], table.sales[sold].clip(max=1e18))[counts > 0] / counts[counts > 0]
    median, low, high = np.quantile(means, [0.5, 0.1, 0.9]).tolist() if len(means) else (0.0, 0.0, 0.0)
    return median, low, high
