"""Measures the gain from joining, from a task's trial.

The interval is a paired delete-a-group jackknife over units, so it serves any measure, and rows of one unit
do not count as independent.
"""

import math
from typing import Any

import numpy as np

from fedkg.task.base import Task
from fedkg.task.gain import Gain, GainPart
from fedkg.task.trial import MIN_UNITS, Array, Joined, Outcomes, Trial

_MAX_GROUPS = 30
_ERROR_RATE = 0.05


def measure_gain(task: Task, table: Any, joined: Joined) -> Gain | None:
    """None if the task has no trial."""
    trial = task.trial(table, joined)
    return None if trial is None else gain_in(trial)


def gain_in(trial: Trial) -> Gain:
    """The whole has a 95% interval, and the slices' intervals hold together with 95% (Bonferroni).

    So a silo that gains nothing reports a gain anywhere with a probability of at most 5%.
    """
    slices = max(len(trial.parts) - 1, 1)
    parts = [_part(trial, each, _ERROR_RATE / (slices if at else 1)) for at, each in enumerate(trial.parts)]
    return Gain(
        metric=trial.metric,
        meaning=trial.meaning,
        higher_is_better=trial.higher_is_better,
        explanation=trial.explanation,
        parts=tuple(filter(None, parts)) if parts and parts[0] else (),
    )


def _part(trial: Trial, outcomes: Outcomes, error_rate: float) -> GainPart | None:
    from scipy.special import stdtrit

    def scores(rows: Array | slice) -> list[float]:
        return [trial.score(outcomes.truth[rows], each[rows]) for each in (outcomes.joined, outcomes.alone)]

    units, unit = np.unique(outcomes.unit, return_inverse=True)
    if (groups := min(len(units), _MAX_GROUPS)) < MIN_UNITS:
        return None
    group = np.random.default_rng(0).permutation(len(units))[unit] % groups
    joined, alone = scores(slice(None))
    differences = np.subtract(*np.array([scores(group != at) for at in range(groups)]).T)
    variance = (groups - 1) * differences.var() + (trial.fit_noise * alone) ** 2
    if trial.is_share:
        # Agresti and Min's half a row each way. Without it, a few rows that all agree would claim certainty.
        variance += len(unit) ** -2
    if not math.isfinite(joined + alone + variance):
        return None
    return GainPart(
        name=outcomes.name,
        units=len(units),
        rows=len(unit),
        alone=alone,
        joined=joined,
        gain=(joined - alone) * (1 if trial.higher_is_better else -1),
        margin=float(stdtrit(groups - 1, 1 - error_rate / 2)) * math.sqrt(variance),
    )
