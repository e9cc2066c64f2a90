"""Fits a student on all of a silo's columns, and validates it on the silo's latest periods.

A trial student trains without those periods and is scored on them. The final student trains on all.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedkg.errors import InputError
from fedkg.task.context import Context
from fedkg.task.model import Comparison, Fit
from fedkg.task.stage import State
from fedkg.tasks.sales.common.calendar import DAYS_PER_YEAR, Array
from fedkg.tasks.sales.common.network import forward_numpy
from fedkg.tasks.sales.common.series import MAX_SALES, FeatureSchema
from fedkg.tasks.sales.common.teacher import Teacher
from fedkg.tasks.sales.common.windows import Windows, concatenate, select
from fedkg.tasks.sales.data.missing import for_personal_use
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal import student
from fedkg.tasks.sales.personal.calibration import Calibration
from fedkg.tasks.sales.personal.forecaster import Forecaster, student_windows
from fedkg.tasks.sales.personal.metrics import wape
from fedkg.tasks.sales.personal.model import SalesModel
from fedkg.tasks.sales.personal.splits import ValidationSplit
from fedkg.tasks.sales.personal.student_schema import student_schema, with_closures

_PROMOTION_MARGIN = 0.01  # Tuned: two equally good fits differ by about this much in relative WAPE.


def fit(table: SalesTable, context: Context, state: State | None, previous: SalesModel | None) -> Fit:
    teacher = None if state is None else Teacher.from_state(FeatureSchema.shared(context.settings), state)
    dataset = StudentDataset(table, student_schema([table], context.settings), teacher, context.seed)
    trial, final = (student.train(dataset.training(final=final), context.seed) for final in (False, True))
    return dataset.validate(trial, final, previous)


class StudentDataset:
    """A silo's windows with their soft labels, split by time."""

    def __init__(self, table: SalesTable, schema: FeatureSchema, teacher: Teacher | None, seed: int) -> None:
        if table.frequency != schema.frequency:
            raise InputError(f"the job is for {schema.frequency} sales, but these are {table.frequency}")
        table = for_personal_use(table)
        self.schema = with_closures(schema, table)
        self.split = ValidationSplit.sample(table, self.schema, seed)
        years = np.ptp(table.day) / DAYS_PER_YEAR if len(table) else 0
        self.teacher = teacher.relaxed_for(years) if teacher else None
        self.windows = student_windows(self.split.windows, self.schema, self.teacher)

    def training(self, *, final: bool) -> Windows:
        early = self.windows["origin"] < self.split.cutoff
        return select(self.windows, (early | final) & self.windows["mask"].any(axis=1))

    def validate(
        self, trial: Mapping[str, Array], final: Mapping[str, Array], previous: SalesModel | None = None
    ) -> Fit:
        """Calibrate and score with the `trial` weights, and make a model of the `final` ones."""
        held_out, table = self._since(self.split.cutoff), self.split.table
        forecaster = Forecaster(self.schema, trial, self.teacher, self._calibrate(trial, held_out))
        forecasts = {
            "seasonal naive": held_out["seasonal_naive"],
            **({"shared": held_out["teacher_forecast"]} if self.teacher else {}),
            "personal": forecaster.predict(held_out)[0],
        }
        scores = {name: wape(held_out["sales"], forecast) for name, forecast in forecasts.items()}
        kinds = {column.name: column.kind for column in self.schema.columns if table.find(column.name)}
        return Fit(
            model=SalesModel(
                replace(forecaster, weights=final),
                forecaster,
                kinds,
                _typical_sales(table),
                self.split.cutoff,
                table.missing,
            ),
            metric="WAPE",
            scores=scores,
            comparison=self._compare(forecaster, previous) if previous else None,
            metrics={"soft_label_weight": forecaster.calibration.soft_label_weight} if self.teacher else {},
        )

    def _since(self, period: int) -> Windows:
        return select(self.windows, self.windows["origin"] >= period)

    def _calibrate(self, trial: Mapping[str, Array], held_out: Windows) -> Calibration:
        origins, cutoff, year = self.windows["origin"], self.split.cutoff, self.schema.grid.year
        short = bool(cutoff - origins.min(initial=cutoff) < year)
        calibration = Calibration.fit_shares(forward_numpy(trial, held_out), held_out, short_history=short)
        # Errors are seasonal too, so the whole last year counts, and its held-out part twice.
        latest = held_out if short else concatenate([held_out, self._since(origins.max() - year)])
        return calibration.fit_stretch(forward_numpy(trial, latest), latest)

    def _compare(self, trial: Forecaster, model: SalesModel) -> Comparison | None:
        """None if the previous model could not answer from this table, and so has to go."""
        earlier, split = model.trial, self.split
        if earlier.schema.frequency != self.schema.frequency or not all(map(split.table.find, model.kinds)):
            return None
        # A longer history has a longer validation span, on whose start the earlier model was trained.
        unseen = replace(split, cutoff=max(split.cutoff, model.trial_cutoff or split.cutoff)).held_out()

        def error(forecaster: Forecaster) -> float:
            windows = forecaster.windows(unseen.windows)
            return wape(windows["sales"], forecaster.predict(windows)[0])

        score, previous = error(trial), error(earlier)
        margin = _PROMOTION_MARGIN * previous
        return Comparison(metric="WAPE", new=score, previous=previous, margin=margin, higher_is_better=False)


def _typical_sales(table: SalesTable) -> tuple[float, float, float]:
    sold = table.sales > 0
    counts = np.bincount(table.owner[sold])
    sums = np.bincount(table.owner[sold], table.sales[sold].clip(max=MAX_SALES))
    means = sums[counts > 0] / counts[counts > 0]
    median, low, high = np.quantile(means, [0.5, 0.1, 0.9]).tolist() if len(means) else (0.0, 0.0, 0.0)
    return median, low, high
