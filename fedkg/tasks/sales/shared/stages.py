"""The shared track: the consortium's mean profile, then the teacher. Both read the shared columns only."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from fedkg.errors import InputError
from fedkg.task.context import Context
from fedkg.task.optimisers import adam_step, weights_of, with_weights
from fedkg.task.padding import padded
from fedkg.task.stage import (
    COORDINATOR_ONLY,
    Batch,
    Gradient,
    Inputs,
    Stage,
    State,
    Statistic,
    Step,
    Total,
)
from fedkg.task.units import Unit
from fedkg.tasks.sales.common import network, teacher
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.seasonal_profile import NO_PRIOR, Prior, Profile, design
from fedkg.tasks.sales.common.series import Layout, Series
from fedkg.tasks.sales.common.tcn import TCN
from fedkg.tasks.sales.common.teacher import MEAN, SPREAD
from fedkg.tasks.sales.common.windows import join, windows
from fedkg.tasks.sales.config import PROFILE, TEACHER, Settings

_POOL = f"{COORDINATOR_ONLY}{PROFILE}.pool"
_TALLY = 0.4
"""The length that a profile's weight takes up in a unit's vector."""
_LEAST_SPREAD = 0.25
_SERIES_PER_UNIT = 4
_PERIODS_KEPT = 336
"""Periods to forecast that one unit holds in memory, over all its windows."""
_PERIODS_PER_STEP = 84
_RATE = 0.025
_UNITS_PER_DEVIATION = 20
# Lifts nearly every unit's gradient to the clip, so that none of the budget goes on slack.
_LOSS_SCALE = 25.0

STATE_BOUNDS = {SPREAD: (_LEAST_SPREAD, 1.0)}


def stages(settings: Settings) -> list[Stage]:
    return [
        MeanProfile(name=PROFILE, rounds=1, steps=6, weight=0.3),
        TeacherTraining(
            name=TEACHER,
            rounds=settings.rounds,
            steps=settings.steps,
            weight=0.7,
            personalise=settings.refit_each_round,
        ),
    ]


@dataclass(frozen=True)
class _Shapes:
    """What follows from the job's settings."""

    layout: Layout
    layers: dict[str, tuple[int, int]]
    profile_scale: Array
    """A profile is divided by this before it is sent, which gives it a norm of about 1."""


@lru_cache(maxsize=4)
def _shapes(settings: Settings) -> _Shapes:
    layout = Layout.shared(settings)
    spread = design(teacher.blank_series(layout), layout).spread
    layers = network.shapes(teacher.SIZE, teacher.blank_window(layout))
    return _Shapes(layout, layers, (spread * np.sqrt(len(spread) / 5)).astype(np.float32))


def _module(context: Context) -> TCN:
    return TCN(_shapes(context.settings).layers, context.seed)


def initial_state(context: Context, earlier: State | None) -> State:
    state = {
        MEAN: torch.zeros(len(_shapes(context.settings).profile_scale)),
        SPREAD: torch.ones(1),
        **weights_of(_module(context), TEACHER),
    }
    if earlier is None:
        return state
    if any(name not in earlier or earlier[name].shape != state[name].shape for name in state):
        raise InputError("the earlier job has another frequency or other shared columns")
    return {name: earlier[name] for name in state}


def _sampled_series(layout: Layout, unit: Unit, rng: np.random.Generator) -> list[Series]:
    """A few of the unit's series, less those with too few sales to learn from."""
    rows, found = unit.rows, []
    for member in rng.permutation(np.unique(rows["series"]))[:_SERIES_PER_UNIT]:
        own = rows["series"] == member
        cells = {column.name: rows[f"column.{column.name}"][own] for column in layout.columns}
        found.append(layout.series(rows["day"][own], rows["sales"][own], cells, cache_calendar=False))
    return [series for series in found if (series.sales > 0).sum() > 1]


class MeanProfile(Stage[_Shapes]):
    """The mean and spread of the series' seasonal profiles, which become each profile's prior."""

    def prepare(self, context: Context, state: State) -> _Shapes:
        return _shapes(context.settings)

    @staticmethod
    def encode(shapes: _Shapes, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        """The unit's profile, its squared norm and 1, all times a weight that grows with its history.

        Clipping only lowers the weight, so the totals still give a weighted mean and variance.
        """
        layout = shapes.layout
        if not (members := _sampled_series(layout, unit, rng)):
            return None
        fits = [Profile(s, layout, NO_PRIOR).fit(np.array([len(s.sales)]))[0][0] for s in members]
        profile = np.mean(fits, axis=0) / shapes.profile_scale
        years = max(np.isfinite(s.sales).sum() for s in members) / layout.clock.year
        value = min(years, 1.5) ** 2 * np.r_[profile, _TALLY * profile @ profile, _TALLY]
        return {"index": np.arange(len(value)), "value": value.astype(np.float32)}

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(len(state[MEAN]) + 2)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        """Pool the stage's releases, then move the prior to their mean, less so where noise prevails."""
        scale = torch.from_numpy(_shapes(context.settings).profile_scale)
        pool = state.get(_POOL, torch.zeros(len(scale) + 3))
        if total is not None:
            pool = pool + torch.cat([total.vector.float(), torch.tensor([total.deviation**2])])
        if not step.ends_stage:
            return {**state, _POOL: pool}
        squares, weight, variance = (pool[-3:] / torch.tensor([_TALLY, _TALLY, 1])).tolist()
        if weight <= _TALLY / 100:
            return {**state, _POOL: torch.zeros_like(pool)}
        mean, noise = pool[:-3] / weight, len(scale) * variance / weight**2
        signal = max(float(mean @ mean) - noise, 0)
        # Shrink as James and Stein would, and again where the divisor is in doubt as well.
        trust = signal / (signal + noise + 1e-12) * _trust(weight, variance**0.5, 2 * len(mean) ** 0.5)
        common = signal / max(squares / weight, 1e-3)
        spread = max(1 - trust * common, _LEAST_SPREAD)
        return {
            **state,
            MEAN: state[MEAN].lerp(mean * scale, trust),
            SPREAD: torch.tensor([spread]),
            _POOL: torch.zeros_like(pool),
        }


class TeacherTraining(Stage[tuple[Layout, Prior]]):
    """KDPFL's teacher: one TCN on the shared columns, by Adam."""

    def prepare(self, context: Context, state: State) -> tuple[Layout, Prior]:
        return _shapes(context.settings).layout, teacher.prior_in(state)

    @staticmethod
    def encode(prepared: tuple[Layout, Prior], unit: Unit, rng: np.random.Generator) -> Inputs | None:
        layout, prior = prepared
        if not (members := _sampled_series(layout, unit, rng)):
            return None
        horizon, clock = layout.horizon, layout.clock
        count = -(-min(max(_PERIODS_KEPT // horizon, 4), 48) // len(members))
        parts = []
        for series in members:
            # Half the series pretend to be young, so that the teacher also learns to help a newcomer.
            if rng.random() < 0.5:
                series = series.since(int(rng.integers(max(len(series.sales) - clock.year * 3 // 4, 1))))
                end = min(len(series.sales) - 1, clock.year)
            else:
                end = len(series.sales) - 1
            origins = np.sort(1 + np.sqrt(rng.random(count)) * (end - 1)).astype(int)
            parts.append(windows(series, layout, prior, origins, horizon))
        joined = join(parts)
        useful = joined["known"].any(axis=1)
        inputs = {name: padded(joined[name][useful], count * len(members)) for name in network.LEARNT_FROM}
        return inputs | {"count": np.array([useful.sum()])} if useful.any() else None

    def query(self, context: Context, state: State) -> Gradient:
        windows_a_step = min(max(_PERIODS_PER_STEP // context.settings.periods_ahead, 2), 16)
        module = with_weights(_module(context), state, TEACHER)
        return Gradient(module, partial(_loss, windows_a_step), max_loss=_LOSS_SCALE / 2)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is None:
            return state
        # Adam would take full steps on pure noise, so shorten them where units are few.
        rate = _RATE * _trust(total.units, total.deviation, _UNITS_PER_DEVIATION) * (1 - step.progress)
        return adam_step(state, TEACHER, _module(context), total.vector, rate=rate)


def _loss(windows_a_step: int, module: TCN, batch: Batch) -> Tensor:
    draws = batch.uniform(windows_a_step)
    count = batch["count"]
    each = torch.arange(len(batch), device=count.device)
    chosen = each[:, None], torch.minimum((draws * count).long(), count - 1)
    seen = {name: batch[name][chosen] for name in network.LEARNT_FROM}
    errors = module(seen)[..., 0] * seen["baseline"] - seen["actual"]
    losses: Tensor = (network.huber(errors) * seen["known"]).sum(dim=(1, 2))
    return _LOSS_SCALE * losses / seen["known"].sum(dim=(1, 2)).clamp(min=1)


def _trust(units: float, deviation: float, needed: float) -> float:
    """From 0 to 1; one half when there are `needed` units for each unit of the noise's deviation."""
    signal = max(units, 0.0) ** 2
    return signal / (signal + (needed * deviation) ** 2 + 1e-9)
