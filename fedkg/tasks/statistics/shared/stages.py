"""One stage, which releases the same totals at every step and keeps their inverse-variance mean.

A silo that leaves or joins changes what is summed, so each cohort has a mean of its own. The answer is one
cohort's, and never a blend in which some silos count by half.
"""

from collections.abc import Sequence

import numpy as np
import torch

from fedkg.engine.plan import MAX_SHARE
from fedkg.task.context import Context
from fedkg.task.stage import COORDINATOR_ONLY, METRIC, Inputs, Stage, State, Statistic, Step, Total
from fedkg.task.units import Unit
from fedkg.tasks.statistics.common import layout
from fedkg.tasks.statistics.common.layout import DEVIATION, SILOS, STEPS, TOTALS, UNITS, Slot
from fedkg.tasks.statistics.config import StatisticsSettings

_ANSWER = (TOTALS, DEVIATION, UNITS, SILOS, STEPS)
# Units are bounded before the engine sees them. This keeps its clip clear of their rounding errors.
_CLIP = 1 + 1e-6


class Totals(Stage[Sequence[Slot]]):
    def prepare(self, context: Context, state: State) -> Sequence[Slot]:
        return layout.lay_out(context.settings)

    @staticmethod
    def encode(slots: Sequence[Slot], unit: Unit, rng: np.random.Generator) -> Inputs:
        index, value = [], []
        for number, slot in enumerate(slots):
            group, measured = map(unit.rows.__getitem__, layout.row_names(number))
            cells, totals, scaled = slot.bounding.contributions(
                np.zeros(len(group), np.int64), group, measured, 1
            )
            index += [slot.start + cells, np.array([slot.end])]
            value += [slot.gain * totals, slot.scaled_gain * scaled]
        return {"index": np.concatenate(index), "value": np.concatenate(value)}

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(len(state[TOTALS]))

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is None:
            return state
        # A cohort's noise is the same at every step, so its plain mean has the least variance.
        prefix = f"{COORDINATOR_ONLY}cohort_{total.cohort}."
        steps = float(state.get(prefix + STEPS, 0)) + 1
        answer = {
            DEVIATION: _float64(total.deviation / steps**0.5),
            SILOS: _float64(total.members),
            STEPS: _float64(steps),
        }
        for name, new in (TOTALS, total.vector.double()), (UNITS, _float64(total.units)):
            answer[name] = state.get(prefix + name, new).lerp(new, 1 / steps)
        state = {**state, **{prefix + name: tensor for name, tensor in answer.items()}}
        if _worth(answer) < _worth(state):
            return state
        scaled = max(slot.scaled_share(answer) for slot in layout.lay_out(context.settings))
        return {**state, **answer, f"{METRIC}scaled_down": _float64(scaled)}


def _worth(answer: State) -> float:
    """The squared ratio of signal to noise, were all silos alike."""
    silos, deviation = float(answer[SILOS]), float(answer[DEVIATION])
    return (silos / deviation) ** 2 if deviation else float(answer[STEPS])


def _float64(number: float) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64)


def stages() -> list[Stage]:
    """As few steps as can spend the whole budget."""
    return [Totals(name=layout.STAGE, rounds=1, steps=round(1 / MAX_SHARE), weight=1, clip=_CLIP)]


def initial_state(settings: StatisticsSettings) -> State:
    empty = torch.zeros(layout.vector_size(settings), dtype=torch.float64)
    return {name: _float64(0) for name in _ANSWER} | {TOTALS: empty}


STATE_BOUNDS = dict.fromkeys((TOTALS, UNITS), (-1e12, 1e12)) | dict.fromkeys(
    (DEVIATION, SILOS, STEPS), (0, 1e12)
)
