"""Turns a panel into windows with everything that a personal model's members read."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedkg.tasks.sales.common.asof_features import AsOfFeatures
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.category_profiles import effect_columns
from fedkg.tasks.sales.common.network import forward_numpy
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.seasonal_profile import NO_PRIOR, Prior, regressor_owners, yearly_effect
from fedkg.tasks.sales.common.series import FLAG_ON, Column, FeatureSchema
from fedkg.tasks.sales.common.teacher import Teacher
from fedkg.tasks.sales.common.windows import Windows, build_windows, by_window, stack_channels
from fedkg.tasks.sales.personal.categories import CategoryProfiles
from fedkg.tasks.sales.personal.history_features import history_features, is_intermittent
from fedkg.tasks.sales.personal.peers import Peers, centred_mean
from fedkg.tasks.sales.personal.yearly_shape import YearlyShapes

# Tuned. The teacher's factor carries privacy noise, and effects that a silo's own columns may explain.
_TEMPERATURE = 2
_MAX_FLAGGED = 0.2
_FEW_PERIODS = 13  # With more in a year, trees that know the time of year learn dates by heart.


@dataclass(frozen=True)
class Features:
    schema: FeatureSchema
    """The student's."""
    spare: tuple[Column, ...] = ()
    """Known-ahead columns that did not help the baseline. The trees may still find a use for them."""
    teacher: Teacher | None = None
    categories: CategoryProfiles | None = None
    peers: Peers | None = None
    """None in a model that has only a student."""

    @cached_property
    def columns(self) -> dict[str, Column]:
        """Every column that is read, by name."""
        labels = (each.column for each in (self.categories, self.peers) if each and each.column)
        attributes = (Column(name=name, kind="text", ahead=False) for name in labels)
        shared = self.teacher.schema.columns if self.teacher else ()
        return {column.name: column for column in (*attributes, *shared, *self.spare, *self.schema.columns)}

    def asof(self, panel: Panel, origins: Array, leads: int) -> AsOfFeatures:
        return AsOfFeatures(self.schema.encode(panel), self.schema, self._prior(panel), origins, leads)

    def windows(self, panel: Panel, origins: Array, leads: int) -> Windows:
        """The student's windows, with a `soft_label`, the `teacher_forecast` and the other members' inputs.

        A soft label is the teacher's softened factor on the student's baseline. The teacher's own baseline
        would teach the student to ignore the columns that only its silo has. With no teacher the factor is 1.
        """
        asof = self.asof(panel, origins, leads)
        windows = build_windows(asof)
        windows["soft_label"] = windows["baseline"]
        if teacher := self.teacher:
            shared = windows
            if teacher.schema.columns != self.schema.columns:
                series = teacher.schema.encode(panel)
                shared = build_windows(AsOfFeatures(series, teacher.schema, teacher.prior, origins, leads))
            factor = forward_numpy(teacher.weights, shared)[..., 0]
            windows["soft_label"] = factor ** (1 / _TEMPERATURE) * windows["baseline"]
            windows["teacher_forecast"] = factor * shared["baseline"] * shared["scale"][:, None]
        return windows | self._member_inputs(panel, asof) if self.peers else windows

    @cached_property
    def _shared_regressors(self) -> tuple[Array, list[int]]:
        """Which of the teacher's regressors the student keeps, and where the categories' effects belong."""
        assert self.teacher
        shared = self.teacher.schema
        hashed = {column.name for column in self.schema.columns if column.values is None}
        owners = regressor_owners(shared)
        kept = np.array([column.name in hashed for column in shared.columns] + [True])[owners]
        return kept, [owners.tolist().index(column) for column in effect_columns(shared)]

    def _prior(self, panel: Panel) -> Prior:
        if self.teacher is None:
            return NO_PRIOR
        (kept, main), prior = self._shared_regressors, self.teacher.prior
        mean = np.tile(prior.mean, (len(panel.sales), 1))
        if self.categories:
            mean[:, main] += self.categories.effects[self.categories.rows_of(panel)]
        return replace(prior, mean=mean[:, kept])

    def shapes(self, panel: Panel, asof: AsOfFeatures, flagged: Array) -> YearlyShapes:
        assert self.peers
        peers = self.peers.sales(self.peers.groups(panel), panel.calendar.periods)
        return YearlyShapes(asof, flagged, peers, self._released_shape(panel))

    def _released_shape(self, panel: Panel) -> Array | None:
        """The category's yearly shape, or else the consortium's. [series, periods]"""
        if self.teacher is None:
            return None
        calendar, categories = panel.calendar, self.categories
        effect = yearly_effect(self.teacher.prior, self.teacher.schema, calendar).clip(-2, 2)
        if categories is None:
            return np.broadcast_to(np.exp(effect), panel.sales.shape)
        # A category's shape is by week, so single days come from the consortium's.
        within_week = effect - centred_mean(effect[None], calendar.grid.week)
        return np.asarray(categories.yearly_shape(categories.rows_of(panel), calendar) * np.exp(within_week))

    def _member_inputs(self, panel: Panel, asof: AsOfFeatures) -> Windows:
        assert self.peers
        calendar, spare_schema = panel.calendar, self.schema.with_columns(self.spare)
        kept = _by_column(self.schema, asof.series.known_ahead)
        spare = _by_column(spare_schema, spare_schema.encode(panel).known_ahead)
        flagged = _flagged(np.concatenate([kept, spare], axis=-1)) & (calendar.grid.frequency == "weekly")
        shapes = self.shapes(panel, asof, flagged)
        history = history_features(asof)
        targets = asof.targets[None]
        inputs = stack_channels(
            baseline=asof.baseline,
            lead=np.arange(targets.shape[-1])[None, None],
            occurrence=asof.probability,
            seasonal_effects=asof.effects,
            weekday_residual=asof.weekday_residuals,
            yearly_residuals=asof.yearly_residuals,
            level_ratios=asof.level_ratios[:, :, None],
            weekday=calendar.weekday[targets],
            day_of_month=calendar.day_of_month[targets],
            time_of_year=calendar.year_phase[targets] * (calendar.grid.year <= _FEW_PERIODS),
            peer_group=self.peers.groups(panel)[:, None, None],
            **shapes.features(),
            **history,
            columns=_column_features(kept, asof),
        )
        return by_window(
            own_shape=shapes.own,
            group_shape=shapes.group,
            has_last_year=shapes.years > 0,
            peak=shapes.peaks(),
            intermittent=is_intermittent(asof, history),
            lapsed=history["since_last_sale"][..., 0] >= calendar.grid.week,
            tree_inputs=inputs,
            spare_inputs=_column_features(spare, asof),
        )


def _by_column(schema: FeatureSchema, channels: Array) -> Array:
    """Each known-ahead column's number, or its label's code from 1. [series, periods, columns]"""
    columns = [column for column in schema.columns if column.ahead]
    weights, start = np.zeros((channels.shape[-1], len(columns)), np.float32), 0
    for index, column in enumerate(columns):
        weights[start : start + column.width, index] = (
            (1, 0) if column.kind == "number" else np.arange(column.width) + 1
        )
        start += column.width
    return np.asarray(channels @ weights)


def _flagged(values: Array) -> Array:
    """The periods in which a flag or label that is mostly off is on. [series, periods]"""
    on = values[:, :-1] >= FLAG_ON - 1e-3
    rare = (on.mean(axis=1) <= _MAX_FLAGGED) & ((on | (values[:, :-1] == 0)).mean(axis=1) > 0.9)
    return np.pad((on & rare[:, None]).any(axis=-1), ((0, 0), (0, 1)))


def _column_features(values: Array, asof: AsOfFeatures) -> Array:
    """Each column's change from its recent mean, and from the periods on either side."""
    month, last = asof.schema.grid.month, values.shape[1] - 1
    recent = values[:, (asof.origins - 1 - np.arange(month)).clip(0)].mean(axis=2, keepdims=True)
    before, now, after = (values[:, (asof.targets + shift).clip(0, last)] for shift in (-1, 0, 1))
    # Rounded, or the trees would split on the rounding errors of a constant.
    return np.concatenate([now - recent, now - before, now - after], axis=-1).round(4)
