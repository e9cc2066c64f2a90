"""Fits a personal model on all of a silo's columns, and validates it on the silo's latest periods.

A trial model trains without those periods and is scored on them. The final model trains on all.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.options import Kind
from fedkg.task.context import Context
from fedkg.task.model import Comparison, Fit
from fedkg.task.stage import State
from fedkg.tasks.sales.common.calendar import DAYS_PER_YEAR, Array
from fedkg.tasks.sales.common.network import forward_numpy
from fedkg.tasks.sales.common.panel import MAX_SALES
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.common.teacher import Teacher
from fedkg.tasks.sales.common.windows import Windows, select
from fedkg.tasks.sales.config import CATEGORY_PRECISION, CATEGORY_SUMS, SalesSettings
from fedkg.tasks.sales.data.missing import for_personal_use
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal import student
from fedkg.tasks.sales.personal.blend import MEMBERS, Blend
from fedkg.tasks.sales.personal.calibration import Calibration
from fedkg.tasks.sales.personal.categories import CategoryProfiles
from fedkg.tasks.sales.personal.column_selection import select_columns
from fedkg.tasks.sales.personal.features import Features
from fedkg.tasks.sales.personal.forecaster import Forecaster
from fedkg.tasks.sales.personal.intervals import calibrated
from fedkg.tasks.sales.personal.metrics import wape
from fedkg.tasks.sales.personal.model import SalesModel
from fedkg.tasks.sales.personal.panels import PanelLoader
from fedkg.tasks.sales.personal.peers import Peers
from fedkg.tasks.sales.personal.splits import ValidationSplit, labelled
from fedkg.tasks.sales.personal.student_schema import student_schema
from fedkg.tasks.sales.personal.trees import Trees

_PROMOTION_MARGIN = 0.01  # Tuned: two equally good fits differ by about this much in relative WAPE.
_SPARE_MARGIN = 0.14  # Tuned: over the root of the number of series, what spare columns must gain the trees.


def fit(table: SalesTable, context: Context, state: State | None, previous: SalesModel | None) -> Fit:
    silo = Silo(table, context, state)
    dataset = StudentDataset(silo, silo.features(student_schema([table], context.settings)))
    trial, final = (student.train(dataset.training(final=final), context.seed) for final in (False, True))
    return dataset.validate(trial, final, previous)


def trial_alone(table: SalesTable, context: Context) -> tuple[Forecaster, ValidationSplit]:
    """The trial model that `fit` would make with no shared track, less its intervals."""
    silo = Silo(table, context, None)
    dataset = StudentDataset(silo, silo.features(student_schema([table], context.settings)))
    return dataset.blended(student.train(dataset.training(final=False), context.seed)), silo.split


class Silo:
    """A silo's rows, their split by time, and what it takes from the shared track."""

    def __init__(self, table: SalesTable, context: Context, state: State | None) -> None:
        settings: SalesSettings = context.settings
        if table.frequency != settings.frequency:
            raise InputError(f"the job is for {settings.frequency} sales, but these are {table.frequency}")
        self.table, self.seed, shared = for_personal_use(table), context.seed, FeatureSchema.shared(settings)
        self.split = ValidationSplit.sample(self.table, shared, self.seed)
        years, category = (
            np.ptp(self.table.day) / DAYS_PER_YEAR if len(table) else 0,
            settings.category_column,
        )
        self._features = Features(shared, peers=Peers.of(self.table, settings))
        if state is None:
            return
        categories = None
        if category and (precision := float(state[CATEGORY_PRECISION][0])) > 0:
            sums, labels = np.asarray(state[CATEGORY_SUMS]), set(self.table.column(category, "text"))
            categories = CategoryProfiles.denoised(category, sums, precision**-0.5, shared, labels)
        teacher = Teacher.from_state(shared, state).relaxed_for(years)
        self._features = replace(self._features, teacher=teacher, categories=categories)

    def features(self, schema: FeatureSchema) -> Features:
        """With those of the schema's columns that help in this silo."""
        return select_columns(replace(self._features, schema=schema), self.split, self.seed)


class StudentDataset:
    """A silo's windows with their soft labels, split by time."""

    def __init__(self, silo: Silo, features: Features) -> None:
        self.split, self.features, self.seed = silo.split, features, silo.seed
        self.windows = self.split.windows(PanelLoader(silo.table, features.columns), features.windows)
        origins, cutoff, year = self.windows["origin"], self.split.cutoff, features.schema.grid.year
        self._is_young = bool(cutoff - origins.min(initial=cutoff) < year)
        # Once a silo has a year behind it, its first year's errors say little of those to come.
        later = origins >= origins.min(initial=cutoff) + year
        enough = later.any() and np.ptp(origins[later]) >= features.schema.grid.month / 2
        self.windows["comparable"] = (later | (not enough))[:, None]
        self._held_out = select(self.windows, origins >= cutoff)
        self._for_choices = self.split.untested(self._held_out)

    def training(self, *, final: bool) -> Windows:
        return labelled(self.windows) if final else self.split.training(self.windows)

    def validate(
        self, trial: Mapping[str, Array], final: Mapping[str, Array], previous: SalesModel | None = None
    ) -> Fit:
        """Choose the blend and score with the `trial` student, and make a model of the `final` one."""
        held_out, table, features = self._held_out, self.split.table, self.features
        forecaster = calibrated(self.blended(trial), self.windows, self.split, is_young=self._is_young)
        forecasts = {
            "seasonal naive": held_out["seasonal_naive"],
            **({"shared": held_out["teacher_forecast"]} if features.teacher else {}),
            "personal": forecaster.predict(held_out)[0],
        }
        trees = forecaster.trees and Trees.fit(
            self.training(final=True), self.seed, spare=forecaster.trees.spare, final=True
        )
        observed = table.day[np.isfinite(table.sales)]
        kinds: dict[str, Kind] = {name: c.kind for name, c in features.columns.items() if table.find(name)}
        model = SalesModel(
            replace(forecaster, weights=final, trees=trees),
            forecaster,
            kinds,
            _typical_sales(table),
            self.split.cutoff,
            table.missing,
            int(features.schema.grid.period(observed).max()) + 1 if len(observed) else None,
        )
        metrics = {
            f"{name}_weight": weight for name, weight in zip(MEMBERS, forecaster.blend.weights, strict=True)
        }
        if features.teacher:
            metrics["soft_label_weight"] = forecaster.calibration.soft_label_weight
        return Fit(
            model=model,
            metric="WAPE",
            scores={name: wape(held_out["sales"], forecast) for name, forecast in forecasts.items()},
            comparison=self._compare(forecaster, previous) if previous else None,
            metrics=metrics,
        )

    def _trial_trees(self) -> Trees | None:
        """With the spare columns only if they clearly help."""
        training, held_out = self.training(final=False), self._for_choices
        trees = None if self._is_young else Trees.fit(training, self.seed, spare=False)
        if not trees or not self.features.spare or not (wider := Trees.fit(training, self.seed, spare=True)):
            return trees
        plain, other = (
            wape(held_out["sales"], t.predict(held_out) * held_out["scale"][:, None]) for t in (trees, wider)
        )
        return wider if other < (1 - _SPARE_MARGIN / len(self.split.origins) ** 0.5) * plain else trees

    def blended(self, weights: Mapping[str, Array]) -> Forecaster:
        held_out, factors = self._for_choices, forward_numpy(weights, self._held_out)
        calibration = Calibration.fit_shares(factors, held_out, short_history=self._is_young)
        forecaster = Forecaster(self.features, weights, calibration, self._trial_trees())
        members, grid = forecaster.members(held_out, factors), self.features.schema.grid
        blend = Blend.fit(members, held_out, grid, has_trees=bool(forecaster.trees), is_young=self._is_young)
        if grid.week > 1:  # A day's peak may follow its date or its weekday, and the student has both.
            return replace(forecaster, blend=blend)
        peaked = self.split.untested(select(self.windows, np.flatnonzero(self.windows["peak"].any(axis=1))))
        return replace(
            forecaster,
            blend=blend.fit_peaks(forecaster.members(peaked, forward_numpy(weights, peaked)), peaked),
        )

    def _compare(self, trial: Forecaster, model: SalesModel) -> Comparison | None:
        """None if the previous model could not answer from this table, and so has to go."""
        earlier, split = model.trial, self.split
        if earlier.schema.frequency != trial.schema.frequency or not all(map(split.table.find, model.kinds)):
            return None
        # A longer history has a longer validation span, on whose start the earlier model was trained.
        unseen = replace(split, cutoff=max(split.cutoff, model.trial_cutoff or split.cutoff)).held_out()

        def error(forecaster: Forecaster) -> float:
            windows = forecaster.windows(unseen)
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
