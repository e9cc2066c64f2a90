"""The personal track: a student on all of a silo's columns, checked on the silo's latest periods."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedkg.errors import InputError
from fedkg.task.context import Context
from fedkg.task.model import Comparison, Fit
from fedkg.task.stage import State
from fedkg.tasks.sales.common import network
from fedkg.tasks.sales.common.calendar import YEAR, Array
from fedkg.tasks.sales.common.series import LARGEST_SALES, Layout
from fedkg.tasks.sales.common.teacher import Teacher
from fedkg.tasks.sales.common.windows import Windows, join, take
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal import student
from fedkg.tasks.sales.personal.calibration import Choices
from fedkg.tasks.sales.personal.forecaster import Forecaster, look
from fedkg.tasks.sales.personal.metrics import wape
from fedkg.tasks.sales.personal.model import SalesModel
from fedkg.tasks.sales.personal.splits import Split
from fedkg.tasks.sales.personal.student_schema import student_layout, with_closures

# Two fits of equal merit differ by about this much, and the newer has seen later data.
_TOLERANCE = 0.01


def fit(table: SalesTable, context: Context, state: State | None, previous: SalesModel | None) -> Fit:
    teacher = None if state is None else Teacher.of(Layout.shared(context.settings), state)
    lessons = Lessons.prepare(table, student_layout([table], context.settings), teacher, context.seed)
    trial, final = (student.train(lessons.training(final=final), context.seed) for final in (False, True))
    return lessons.conclude(trial, final, previous)


@dataclass(frozen=True)
class Lessons:
    """A silo's windows with their soft labels.

    A trial student learns without the latest periods and is validated on them. The final one learns from all.
    """

    split: Split
    layout: Layout
    teacher: Teacher | None
    seen: Windows

    @classmethod
    def prepare(cls, table: SalesTable, layout: Layout, teacher: Teacher | None, seed: int) -> Self:
        if table.frequency != layout.frequency:
            raise InputError(f"the job is for {layout.frequency} sales, but these are {table.frequency}")
        layout = with_closures(layout, table)
        split = Split.draw(table, layout, seed)
        if teacher is not None and len(table):
            teacher = teacher.for_history_of(np.ptp(table.day) / YEAR)
        return cls(split, layout, teacher, look(split.windows, layout, teacher))

    def training(self, *, final: bool) -> Windows:
        early = self.seen["origin"] < self.split.cutoff
        return take(self.seen, (early | final) & self.seen["known"].any(axis=1))

    def conclude(
        self, trial: Mapping[str, Array], final: Mapping[str, Array], previous: SalesModel | None = None
    ) -> Fit:
        """Choose the mix, calibrate the intervals, and compare with the previous model."""
        seen, table = self._since(self.split.cutoff), self.split.table
        choices = self._choose(trial)
        tried = Forecaster(self.layout, trial, self.teacher, choices)
        forecasts = {
            "seasonal naive": seen["naive"],
            **({"shared": seen["shared"]} if self.teacher else {}),
            "personal": tried.predict(seen)[0],
        }
        scores = {name: wape(seen["sales"], forecast) for name, forecast in forecasts.items()}
        kinds = {column.name: column.kind for column in self.layout.columns if table.find(column.name)}
        return Fit(
            model=SalesModel(replace(tried, weights=final), tried, kinds, _usual_sales(table)),
            metric="WAPE",
            scores=scores,
            comparison=self._compare(scores["personal"], previous.trial) if previous else None,
            metrics={"soft_label_weight": choices.soft_label_weight} if self.teacher else {},
        )

    def _since(self, period: int) -> Windows:
        return take(self.seen, self.seen["origin"] >= period)

    def _choose(self, trial: Mapping[str, Array]) -> Choices:
        origins, cutoff, year = self.seen["origin"], self.split.cutoff, self.layout.clock.year
        young = bool(cutoff - origins.min(initial=cutoff) < year)
        held_out = self._since(cutoff)
        choices = Choices.mixed_on(network.run(trial, held_out), held_out, young=young)
        # Errors have seasons too, so the whole last year counts, and its held-out part twice.
        latest = held_out if young else join([held_out, self._since(origins.max() - year)])
        return choices.calibrated_on(network.run(trial, latest), latest)

    def _compare(self, score: float, earlier: Forecaster) -> Comparison | None:
        if earlier.layout.frequency != self.layout.frequency:
            return None
        seen = earlier.look(self.split.latest().windows)
        previous = wape(seen["sales"], earlier.predict(seen)[0])
        return Comparison(
            metric="WAPE", new=score, previous=previous, margin=_TOLERANCE * previous, higher_is_better=False
        )


def _usual_sales(table: SalesTable) -> tuple[float, float, float]:
    sold = table.sales > 0
    counts = np.bincount(table.owner[sold])
    sums = np.bincount(table.owner[sold], table.sales[sold].clip(max=LARGEST_SALES))
    means = sums[counts > 0] / counts[counts > 0]
    median, low, high = np.quantile(means, [0.5, 0.1, 0.9]).tolist() if len(means) else (0.0, 0.0, 0.0)
    return median, low, high
