"""The shared track: the consortium's mean profile, then the teacher. Both read the shared columns only."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedkg.engine.plan import Step
from fedkg.errors import InputError
from fedkg.task.context import Context
from fedkg.task.optimisers import adam_step, weights_of, with_weights
from fedkg.task.padding import padded
from fedkg.task.stage import COORDINATOR_ONLY, Batch, Gradient, Inputs, Query, State, Statistic, Total
from fedkg.task.units import Unit
from fedkg.tasks.sales.common import network, teacher
from fedkg.tasks.sales.common.profile import NO_PRIOR, Prior, Profile, design
from fedkg.tasks.sales.common.series import Layout, Series
from fedkg.tasks.sales.common.tcn import TCN
from fedkg.tasks.sales.common.teacher import MEAN, SPREAD
from fedkg.tasks.sales.common.windows import join, windows
from fedkg.tasks.sales.config import PROFILE, TEACHER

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


class SharedTrack:
    def __init__(self, context: Context) -> None:
        self._seed = context.seed
        self._layout = Layout.shared(context.settings)
        self._shapes = network.shapes(teacher.SIZE, teacher.blank_window(self._layout))
        spread = design(teacher.blank_series(self._layout), self._layout).spread
        # A profile is sent in these units, in which it has a norm of about 1.
        self._unit = torch.tensor(spread * np.sqrt(len(spread) / 5), dtype=torch.float32)

    def _module(self) -> TCN:
        return TCN(self._shapes, self._seed)

    def start(self, earlier: State | None = None) -> State:
        state = {
            MEAN: torch.zeros_like(self._unit),
            SPREAD: torch.ones(1),
            **weights_of(self._module(), TEACHER),
        }
        if earlier is None:
            return state
        if any(name not in earlier or earlier[name].shape != state[name].shape for name in state):
            raise InputError("the earlier job has another frequency or other shared columns")
        return {name: earlier[name] for name in state}

    def encode(self, step: Step, state: State, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        members = [series for series in self._series(unit, rng) if (series.sales > 0).sum() > 1]
        if not members:
            return None
        if step.stage.name == PROFILE:
            return self._profile(members)
        return self._windows(members, teacher.prior_in(state), rng)

    def _series(self, unit: Unit, rng: np.random.Generator) -> Iterator[Series]:
        rows = unit.rows
        for member in rng.permutation(np.unique(rows["series"]))[:_SERIES_PER_UNIT]:
            own = rows["series"] == member
            cells = {column.name: rows[f"column.{column.name}"][own] for column in self._layout.columns}
            yield self._layout.series(rows["day"][own], rows["sales"][own], cells)

    def _profile(self, members: list[Series]) -> Inputs:
        """The unit's profile, its squared norm and 1, all times a weight that grows with its history.

        Clipping only lowers the weight, so the totals still give a weighted mean and variance.
        """
        fits = [Profile(s, self._layout, NO_PRIOR).fit(np.array([len(s.sales)]))[0][0] for s in members]
        profile = np.mean(fits, axis=0) / self._unit.numpy()
        years = max(np.isfinite(s.sales).sum() for s in members) / self._layout.clock.year
        value = min(years, 1.5) ** 2 * np.r_[profile, _TALLY * profile @ profile, _TALLY]
        return {"index": np.arange(len(value)), "value": value.astype(np.float32)}

    def _windows(self, members: list[Series], prior: Prior, rng: np.random.Generator) -> Inputs | None:
        horizon, clock = self._layout.horizon, self._layout.clock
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
            parts.append(windows(series, self._layout, prior, origins, horizon))
        joined = join(parts)
        useful = joined["known"].any(axis=1)
        inputs = {name: padded(joined[name][useful], count * len(members)) for name in network.LEARNT_FROM}
        return inputs | {"count": np.array([useful.sum()])} if useful.any() else None

    def query(self, step: Step, state: State) -> Query:
        if step.stage.name == PROFILE:
            return Statistic(len(self._unit) + 2)
        module = with_weights(self._module(), state, TEACHER)
        return Gradient(module, self._loss, largest_loss=_LOSS_SCALE / 2)

    def _loss(self, module: TCN, batch: Batch) -> Tensor:
        draws = batch.uniform(min(max(_PERIODS_PER_STEP // self._layout.horizon, 2), 16))
        count = batch["count"]
        each = torch.arange(len(batch), device=count.device)
        chosen = each[:, None], torch.minimum((draws * count).long(), count - 1)
        seen = {name: batch[name][chosen] for name in network.LEARNT_FROM}
        errors = module(seen)[..., 0] * seen["baseline"] - seen["actual"]
        losses: Tensor = (network.huber(errors) * seen["known"]).sum(dim=(1, 2))
        return _LOSS_SCALE * losses / seen["known"].sum(dim=(1, 2)).clamp(min=1)

    def apply_update(self, step: Step, state: State, total: Total | None) -> State:
        if step.stage.name == PROFILE:
            return self._absorb_profile(step, state, total)
        if total is None:
            return state
        # Adam would take full strides on pure noise, so shorten them where units are few.
        trust = _trust(total.units, total.deviation, _UNITS_PER_DEVIATION)
        rate = _RATE * trust * (1 - step.in_stage / (step.stage.rounds * step.stage.steps))
        return adam_step(state, TEACHER, self._module(), total.vector, rate=rate)

    def _absorb_profile(self, step: Step, state: State, total: Total | None) -> State:
        """Pool the stage's releases, then move the prior to their mean, less so where noise prevails."""
        pool = state.get(_POOL, torch.zeros(len(self._unit) + 3))
        if total is not None:
            pool = pool + torch.cat([total.vector.float(), torch.tensor([total.deviation**2])])
        if not step.ends_stage:
            return {**state, _POOL: pool}
        squares, weight, variance = (pool[-3:] / torch.tensor([_TALLY, _TALLY, 1])).tolist()
        if weight <= _TALLY / 100:
            return {**state, _POOL: torch.zeros_like(pool)}
        mean, noise = pool[:-3] / weight, len(self._unit) * variance / weight**2
        signal = max(float(mean @ mean) - noise, 0)
        # Shrink as James and Stein would, and again where the divisor is in doubt as well.
        trust = signal / (signal + noise + 1e-12) * _trust(weight, variance**0.5, 2 * len(mean) ** 0.5)
        common = signal / max(squares / weight, 1e-3)
        spread = max(1 - trust * common, _LEAST_SPREAD)
        return {
            **state,
            MEAN: state[MEAN].lerp(mean * self._unit, trust),
            SPREAD: torch.tensor([spread]),
            _POOL: torch.zeros_like(pool),
        }


def _trust(units: float, deviation: float, needed: float) -> float:
    """From 0 to 1; one half when there are `needed` units for each unit of the noise's deviation."""
    signal = max(units, 0.0) ** 2
    return signal / (signal + (needed * deviation) ** 2 + 1e-9)
