"""Releases yearly shapes and price and promotion effects by the job's category.

The state keeps the noised sums. Each silo denoises them itself, as it knows which buckets are in use.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fedkg.engine.plan import MAX_SHARE
from fedkg.task.context import Context
from fedkg.task.earlier import Earlier
from fedkg.task.stage import Inputs, Stage, State, Statistic, Step, Total
from fedkg.task.units import Unit
from fedkg.tasks.sales.common.category_profiles import category_row, row_width
from fedkg.tasks.sales.common.series import FeatureSchema, bucket_of
from fedkg.tasks.sales.common.teacher import Teacher
from fedkg.tasks.sales.config import CATEGORY_PRECISION, CATEGORY_SUMS, CATEGORY_UNITS, SalesSettings
from fedkg.tasks.sales.shared.sampling import BoundedSchema, sample_series

# Tuned, beside 1 for the other stages together. By day, weekdays and promotions outweigh the season.
_WEIGHT, _DAILY_WEIGHT = 2.3, 0.25
_MIN_DEVIATION = 0.1  # Keeps the precision finite in the baselines that have no noise.


def stages(settings: SalesSettings) -> list[Stage]:
    weight = _DAILY_WEIGHT if settings.frequency == "daily" else _WEIGHT
    # A step's share of the budget is capped, so fewer steps would leave some of this stage's unspent.
    steps = math.ceil(weight / (1 + weight) / MAX_SHARE)
    stage = CategoryProfiles(name="categories", rounds=1, steps=steps, weight=weight)
    return [stage] if settings.category else []


def initial_state(settings: SalesSettings, earlier: Earlier | None) -> State:
    """An earlier job's sums carry over if it had the same buckets."""
    if not settings.category:
        return {}
    before = earlier.context.settings if earlier else None
    if earlier and before and _buckets(before) == _buckets(settings):
        return {name: earlier.state[name] for name in (CATEGORY_SUMS, CATEGORY_PRECISION, CATEGORY_UNITS)}
    shape = settings.category_buckets, row_width(FeatureSchema.shared(settings))
    return {
        CATEGORY_SUMS: torch.zeros(shape),
        CATEGORY_PRECISION: torch.zeros(1),
        CATEGORY_UNITS: torch.zeros(1),
    }


def _buckets(settings: SalesSettings) -> tuple[str | None, int]:
    return settings.category_column, settings.category_buckets


@dataclass(frozen=True)
class _Prepared:
    teacher: Teacher
    column: str | None
    buckets: int


class CategoryProfiles(Stage[_Prepared]):
    def prepare(self, context: Context, state: State) -> _Prepared:
        teacher = Teacher.from_state(BoundedSchema.shared(context.settings), state)
        return _Prepared(teacher, *_buckets(context.settings))

    @staticmethod
    def encode(prepared: _Prepared, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        """Each series' row, in its category's bucket. Clipping shares the norm among a unit's series."""
        schema, rows = prepared.teacher.schema, dict[int, np.ndarray]()
        for panel in sample_series(schema, unit, rng):
            if (bucket := bucket_of(panel.labels(prepared.column)[0], prepared.buckets)) >= 0:
                row = category_row(schema.encode(panel), schema, prepared.teacher.prior)
                rows[bucket] = rows.get(bucket, 0) + row
        if not rows:
            return None
        width = row_width(schema)
        index = np.array(list(rows))[:, None] * width + np.arange(width)
        return {"index": index.ravel(), "value": np.concatenate(list(rows.values()), dtype=np.float32)}

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(state[CATEGORY_SUMS].numel())

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        """The inverse-variance mean of all releases so far, those of earlier jobs included."""
        if total is None:
            return state
        sums, added = state[CATEGORY_SUMS], max(total.deviation, _MIN_DEVIATION) ** -2
        precision = state[CATEGORY_PRECISION] + added
        sums = sums.lerp(total.vector.float().reshape(sums.shape), added / precision)
        units = torch.tensor([max(total.units, 0.0)], dtype=torch.float32)
        return {**state, CATEGORY_SUMS: sums, CATEGORY_PRECISION: precision, CATEGORY_UNITS: units}
