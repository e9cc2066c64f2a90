"""The shared track: the consortium's mean profile, then the teacher. Both read the shared columns only."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedkg.errors import InputError
from fedkg.plan import Step
from fedkg.tasks.interface import Context
from fedkg.tasks.sales import network, teacher
from fedkg.tasks.sales.periods import P, Array
from fedkg.tasks.sales.profile import Profile, design
from fedkg.tasks.sales.series import Layout, Series
from fedkg.tasks.sales.spec import PROFILE, TEACHER
from fedkg.tasks.sales.tcn import TCN
from fedkg.tasks.sales.teacher import PRIOR
from fedkg.tasks.sales.windows import join, windows
from fedkg.track import COORDINATOR_ONLY, Batch, Gradient, Inputs, Query, State, Statistic, Total
from fedkg.unit import Unit
from fedkg.weights import adam_step, weights_of, with_weights

_POOL = f"{COORDINATOR_ONLY}{PROFILE}.pool"
_SERIES_PER_UNIT = 4
_PERIODS_KEPT = 336
"""Periods to forecast that one unit holds in memory, over all its windows."""
_PERIODS_PER_STEP = 84
_RATE = 0.03
# Lifts nearly every unit's gradient to the clip, so that none of the budget goes on slack.
_LOSS_SCALE = 10.0


class SharedTrack:
    def __init__(self, context: Context) -> None:
        self._seed = context.seed
        self._layout = Layout.shared(context.settings)
        self._shapes = network.shapes(teacher.SIZE, teacher.blank_window(self._layout, 1))
        spread = design(teacher.blank_series(self._layout), self._layout).spread
        # A profile is sent in these units, in which it has a norm of about 1.
        self._unit = torch.tensor(spread * np.sqrt(len(spread)) / P["pu"], dtype=torch.float32)

    def _module(self) -> TCN:
        return TCN(self._shapes, self._seed)

    def start(self, earlier: State | None = None) -> State:
        state = {PRIOR: torch.zeros_like(self._unit), **weights_of(self._module(), TEACHER)}
        if earlier is None:
            return state
        if any(name not in earlier or earlier[name].shape != state[name].shape for name in state):
            raise InputError("the earlier job has another frequency or other shared columns")
        return {name: earlier[name] for name in state}

    def encode(self, step: Step, state: State, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        members = [series for series in self._series(unit, rng) if (series.sales > 0).sum() > 1]
        if not members:
            return None
        encode = self._profile_change if step.stage.name == PROFILE else self._windows
        return encode(members, state[PRIOR].numpy(), rng)

    def _series(self, unit: Unit, rng: np.random.Generator) -> Iterator[Series]:
        rows = unit.rows
        for member in rng.permutation(np.unique(rows["series"]))[:_SERIES_PER_UNIT]:
            own = rows["series"] == member
            cells = {column.name: rows[f"column.{column.name}"][own] for column in self._layout.columns}
            yield self._layout.series(rows["day"][own], rows["sales"][own], cells)

    def _profile_change(self, members: list[Series], prior: Array, _: np.random.Generator) -> Inputs:
        """One step of EM: how far the unit's own profile lies from the prior that it was fitted with."""
        fits = [Profile(s, self._layout, prior).fit(np.array([len(s.sales)]))[0][0] for s in members]
        change = (np.mean(fits, axis=0) - prior) / self._unit.numpy()
        return {"index": np.arange(len(change)), "value": change.astype(np.float32)}

    def _windows(self, members: list[Series], prior: Array, rng: np.random.Generator) -> Inputs | None:
        horizon, clock = self._layout.horizon, self._layout.clock
        count = -(-min(max(_PERIODS_KEPT // horizon, 4), 48) // len(members))
        parts = []
        for series in members:
            # Half the series pretend to be young, so that the teacher also learns to help a newcomer.
            if rng.random() < 0.5:
                series = series.since(rng.integers(max(len(series.sales) - clock.year * 3 // 4, 1)))
                end = min(len(series.sales) - 1, clock.year)
            else:
                end = len(series.sales) - 1
            origins = np.sort(1 + np.sqrt(rng.random(count)) * (end - 1)).astype(int)
            parts.append(windows(series, self._layout, prior, origins, horizon))
        joined = join(parts)
        useful = joined["known"].any(axis=1)
        inputs = {name: joined[name][useful] for name in network.LEARNT_FROM}
        return inputs | {"count": np.array([useful.sum()])} if useful.any() else None

    def query(self, step: Step, state: State) -> Query:
        if step.stage.name == PROFILE:
            return Statistic(len(self._unit))
        module = with_weights(self._module(), state, TEACHER)
        return Gradient(module, self._loss, largest_loss=_LOSS_SCALE / 2)

    def _loss(self, module: TCN, batch: Batch) -> Tensor:
        draws = batch.uniform(min(max(_PERIODS_PER_STEP // self._layout.horizon, 2), 16))
        count = batch["count"]
        chosen = (
            torch.arange(len(batch))[:, None],
            torch.minimum((draws * count).long(), count - 1).clamp(min=0),
        )
        seen = {name: batch[name][chosen] for name in network.LEARNT_FROM}
        errors = module(seen)[..., 0] * seen["baseline"] - seen["actual"]
        losses: Tensor = (network.huber(errors) * seen["known"]).sum(dim=(1, 2))
        return _LOSS_SCALE * losses / seen["known"].sum(dim=(1, 2)).clamp(min=1)

    def absorb(self, step: Step, state: State, total: Total | None) -> State:
        if step.stage.name == PROFILE:
            return self._absorb_profile(step, state, total)
        if total is None:
            return state
        # Adam would take full strides on pure noise, so shorten them where units are few.
        trust = _trust(total.units, total.deviation, P["tt"])
        rate = P["tlr"] * trust * (1 - step.in_stage / (step.stage.rounds * step.stage.steps))
        return adam_step(state, TEACHER, self._module(), total.vector, rate=rate)

    def _absorb_profile(self, step: Step, state: State, total: Total | None) -> State:
        """Pool a round's releases, then move the prior by their mean, less so where noise prevails."""
        pool = state.get(_POOL, torch.zeros(len(self._unit) + 2))
        if total is not None:
            pool = pool + torch.cat([total.vector.float(), torch.tensor([total.units, total.deviation**2])])
        if not step.ends_round:
            return {**state, _POOL: pool}
        units, deviation = float(pool[-2]), float(pool[-1].sqrt())
        trust = _trust(units, deviation, P["pt"] * len(self._unit) ** 0.5)
        change = trust * pool[:-2] / max(units, 1.0) * self._unit
        return {**state, PRIOR: state[PRIOR] + change, _POOL: torch.zeros_like(pool)}


def _trust(units: float, deviation: float, needed: float) -> float:
    """From 0 to 1; one half when there are `needed` units for each unit of the noise's deviation."""
    signal = max(units, 0.0) ** 2
    return signal / (signal + (needed * deviation) ** 2 + 1e-9)
