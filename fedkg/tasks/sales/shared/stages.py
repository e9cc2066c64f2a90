"""The shared track: the consortium's mean seasonal profile, each category's, then the teacher."""

from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from fedkg.task.context import Context
from fedkg.task.earlier import Earlier
from fedkg.task.optimisers import adam_step, weights_of, with_weights
from fedkg.task.padding import padded
from fedkg.task.pooling import Estimate, pooled
from fedkg.task.stage import COORDINATOR_ONLY, Batch, Gradient, Inputs, Stage, State, Statistic, Step, Total
from fedkg.task.units import Unit
from fedkg.tasks.sales.common.asof_features import AsOfFeatures
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.network import layer_shapes
from fedkg.tasks.sales.common.seasonal_profile import NO_PRIOR, DesignMatrix, Prior, SeasonalProfile
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.common.tcn import TCN, TRAINING_KEYS, huber_loss
from fedkg.tasks.sales.common.teacher import Teacher
from fedkg.tasks.sales.common.windows import build_windows, concatenate
from fedkg.tasks.sales.config import (
    CATEGORY_UNITS,
    MIN_STD_FACTOR,
    PRIOR_MEAN,
    PRIOR_STD_FACTOR,
    TEACHER,
    SalesSettings,
)
from fedkg.tasks.sales.shared import categories
from fedkg.tasks.sales.shared.sampling import BoundedSchema, sample_series

_PROFILE = "profile"
_RUNNING_SUM = f"{COORDINATOR_ONLY}profile.pool"
_TARGETS_PER_UNIT = 336  # Periods to forecast that a unit holds in memory, over all its windows.
# The rest are tuned.
_TARGETS_PER_STEP = 84
_WIDER_PRIOR = 1.5  # Shrinkage that suits one series would bias the mean of many towards zero.
_MOMENT_SCALE = 0.4  # Of the weight and the squared norm, which share the clip norm with the profile.
_LEARNING_RATE = 0.04
_UNITS_PER_DEVIATION = 20
_ENOUGH_UNITS = 1000
_LOSS_SCALE = 25.0  # Lifts nearly every unit's gradient to the clip norm, so that no budget is wasted.


def stages(settings: SalesSettings) -> list[Stage]:
    rounds, steps, refit = settings.rounds, settings.steps, settings.refit_each_round
    return [
        MeanProfile(name=_PROFILE, rounds=1, steps=6, weight=0.3),
        *categories.stages(settings),
        TeacherTraining(name=TEACHER, rounds=rounds, steps=steps, weight=0.7, personalise=refit),
    ]


def _profile_scale(settings: SalesSettings) -> Array:
    """Coefficients are divided by this before they are released, which gives them a norm of about 1."""
    schema = FeatureSchema.shared(settings)
    std = DesignMatrix(schema.encode(schema.blank_panel()), schema).prior_std
    return np.asarray(std * np.sqrt(len(std) / 5), np.float32)


@lru_cache(maxsize=4)
def _teacher_shapes(settings: SalesSettings) -> dict[str, tuple[int, int]]:
    schema = FeatureSchema.shared(settings)
    blank = build_windows(
        AsOfFeatures(schema.encode(schema.blank_panel()), schema, NO_PRIOR, np.ones(1, int), 1)
    )
    return layer_shapes(blank, channels=4, hidden=12, outputs=1)


def _new_teacher(context: Context) -> TCN:
    return TCN(_teacher_shapes(context.settings), context.seed)


def initial_state(context: Context, earlier: Earlier | None) -> State:
    state = {
        PRIOR_MEAN: torch.zeros(len(_profile_scale(context.settings))),
        PRIOR_STD_FACTOR: torch.ones(1),
        **weights_of(_new_teacher(context), TEACHER),
    }
    by_category = categories.initial_state(context.settings, earlier)
    if earlier is None:
        return {**state, **by_category}
    estimate = Estimate.stored(earlier.state, _PROFILE) or _estimate_behind_prior(earlier)
    return {
        **{name: earlier.state[name] for name in state},
        **by_category,
        **(estimate.as_state(_PROFILE) if estimate else {}),
    }


def _estimate_behind_prior(earlier: Earlier) -> Estimate | None:
    """Release 0.1.0 kept only the prior. These moments would give it again, with that job's noise."""
    mean = earlier.state[PRIOR_MEAN] / torch.from_numpy(_profile_scale(earlier.context.settings))
    explained = 1 - earlier.state[PRIOR_STD_FACTOR]
    if _PROFILE not in earlier.deviations or explained <= 0:
        return None
    moments = torch.cat([mean, _MOMENT_SCALE * (mean @ mean) / explained, torch.tensor([_MOMENT_SCALE])])
    # A unit with a long history is clipped to norm 1.
    sums = earlier.units * moments / (moments @ moments + mean @ mean * (1 / explained - 1)).sqrt()
    return _estimate(sums, earlier.deviations[_PROFILE])


def _estimate(sums: Tensor, deviation: float) -> Estimate:
    """The last element, the sum of the units' weights, stands for their number."""
    return Estimate.of(sums[:-1], deviation, units=float(sums[-1]), units_deviation=deviation)


class MeanProfile(Stage[tuple[FeatureSchema, Array]]):
    """Empirical Bayes: the mean and variance of the series' seasonal profiles become each profile's prior."""

    def prepare(self, context: Context, state: State) -> tuple[FeatureSchema, Array]:
        return BoundedSchema.shared(context.settings), _profile_scale(context.settings)

    @staticmethod
    def encode(prepared: tuple[FeatureSchema, Array], unit: Unit, rng: np.random.Generator) -> Inputs | None:
        """The unit's coefficients, their squared norm and 1, all times a weight that grows with its history.

        Clipping only lowers the weight, so the totals still give a weighted mean and variance.
        """
        schema, scale = prepared
        if not (members := sample_series(schema, unit, rng)):
            return None
        prior = Prior(np.zeros_like(scale), _WIDER_PRIOR)
        profiles = (SeasonalProfile(schema.encode(panel), schema, prior) for panel in members)
        fits = [each.fit(np.array([each.sold.shape[1]]))[0][0, 0] for each in profiles]
        profile = np.mean(fits, axis=0) / scale
        years = max(np.isfinite(s.sales).sum() for s in members) / schema.grid.year
        value = min(years, 1.5) ** 2 * np.r_[profile, _MOMENT_SCALE * profile @ profile, _MOMENT_SCALE]
        return {"index": np.arange(len(value)), "value": value.astype(np.float32)}

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(len(state[PRIOR_MEAN]) + 2)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        """Sum the stage's releases, pool them with earlier jobs', and take the prior from their mean."""
        sums = state.get(_RUNNING_SUM, torch.zeros(len(state[PRIOR_MEAN]) + 3))
        if total is not None:
            sums = sums + torch.cat([total.vector.float(), torch.tensor([total.deviation**2])])
        if not step.ends_stage:
            return {**state, _RUNNING_SUM: sums}
        state = {**state, _RUNNING_SUM: torch.zeros_like(sums)}
        own = _estimate(sums[:-1], float(sums[-1]) ** 0.5) if sums.any() else None
        earlier = Estimate.stored(state, _PROFILE)
        if own is None or (estimate := pooled(earlier, own)) is None:
            return state
        if earlier:
            variance = float(estimate.precision.median()) ** -1
            sums = torch.cat([estimate.total.float(), torch.tensor([estimate.units, variance])])
        return {**state, **estimate.as_state(_PROFILE), **_prior(sums, context.settings)}


def _prior(sums: Tensor, settings: SalesSettings) -> State:
    """From the summed releases, which are followed by their noise's variance."""
    squares, weight, variance = (sums[-3:] / torch.tensor([_MOMENT_SCALE, _MOMENT_SCALE, 1])).tolist()
    if weight <= _MOMENT_SCALE / 100:
        return {}
    scale = torch.from_numpy(_profile_scale(settings))
    mean, noise = sums[:-3] / weight, len(scale) * variance / weight**2
    signal = max(float(mean @ mean) - noise, 0)
    # James-Stein shrinkage, and more of it where the divisor is itself noisy.
    gain = signal / (signal + noise + 1e-12) * _reliability(weight, variance**0.5, 2 * len(mean) ** 0.5)
    explained = signal / max(squares / weight, 1e-3)
    std_factor = torch.tensor([max(1 - gain * explained, MIN_STD_FACTOR)])
    return {PRIOR_MEAN: torch.zeros_like(mean).lerp(mean * scale, gain), PRIOR_STD_FACTOR: std_factor}


class TeacherTraining(Stage[Teacher]):
    """KDPFL's teacher: one TCN on the shared columns, trained by Adam."""

    def prepare(self, context: Context, state: State) -> Teacher:
        return Teacher.from_state(BoundedSchema.shared(context.settings), state)

    def sample_rate(self, context: Context, state: State) -> float:
        """So small a network gains little from more units. Only a job with a category has counted them."""
        return _ENOUGH_UNITS / max(float(state.get(CATEGORY_UNITS, 0)), _ENOUGH_UNITS)

    @staticmethod
    def encode(teacher: Teacher, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        schema, year = teacher.schema, teacher.schema.grid.year
        if not (members := sample_series(schema, unit, rng)):
            return None
        count = -(-min(max(_TARGETS_PER_UNIT // schema.horizon, 4), 48) // len(members))
        parts = []
        for panel in members:
            end = panel.sales.shape[1] - 1
            # Half the series have their history truncated, so that the teacher also suits a new silo.
            if rng.random() < 0.5:
                panel = panel.since(int(rng.integers(max(end + 1 - year * 3 // 4, 1))))
                end = min(panel.sales.shape[1] - 1, year)
            origins = np.sort(1 + np.sqrt(rng.random(count)) * (end - 1)).astype(int)
            asof = AsOfFeatures(schema.encode(panel), schema, teacher.prior, origins, schema.horizon)
            parts.append(build_windows(asof))
        windows = concatenate(parts)
        labelled = windows["mask"].any(axis=1)
        inputs = {name: padded(windows[name][labelled], count * len(members)) for name in TRAINING_KEYS}
        return inputs | {"count": np.array([labelled.sum()])} if labelled.any() else None

    def query(self, context: Context, state: State) -> Gradient:
        windows_per_step = min(max(_TARGETS_PER_STEP // context.settings.periods_ahead, 2), 16)
        module = with_weights(_new_teacher(context), state, TEACHER)
        return Gradient(module, partial(_loss, windows_per_step), max_loss=_LOSS_SCALE / 2, hooks=True)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is None:
            return state
        # Adam would take full steps on pure noise, so shorten them where units are few.
        rate = _LEARNING_RATE * _reliability(total.units, total.deviation, _UNITS_PER_DEVIATION)
        return adam_step(state, TEACHER, _new_teacher(context), total.vector, rate=rate * (1 - step.progress))


def _loss(windows_per_step: int, module: TCN, batch: Batch) -> Tensor:
    """Each unit's mean Huber loss on a random sample of its windows."""
    draws, count = batch.uniform(windows_per_step), batch["count"]
    units = torch.arange(len(batch), device=count.device)
    chosen = units[:, None], torch.minimum((draws * count).long(), count - 1)
    windows = {name: batch[name][chosen] for name in TRAINING_KEYS}
    losses = huber_loss(module(windows)[..., 0] * windows["baseline"], windows["target"]) * windows["mask"]
    return _LOSS_SCALE * losses.sum(dim=(1, 2)) / windows["mask"].sum(dim=(1, 2)).clamp(min=1)


def _reliability(units: float, deviation: float, needed: float) -> float:
    """Signal over signal plus noise: one half at `needed` units per standard deviation of noise."""
    signal = max(units, 0.0) ** 2
    return signal / (signal + (needed * deviation) ** 2 + 1e-9)
