"""The weights of a personal model's members, chosen on the silo's backtests."""

from itertools import product
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from fedkg.service.settings import Settings
from fedkg.tasks.sales.common.calendar import Array, TimeGrid
from fedkg.tasks.sales.common.windows import Windows

MEMBERS = ("student", "trees", "own_shape", "group_shape")
# Tuned. Candidates are averaged by a softmax of their relative errors, as picking the best would fit noise.
_TEMPERATURE, _STEPS, _MAX_ROWS = 0.01, 5, 40_000
_MANY_SERIES = 200  # With more, backtests are more precise, and the softmax is sharper.
_USUAL, _USUAL_BY_DAY = (0.2, 0.3, 0.45, 0.35), (0.7, 0.15, 0.05, 0.1)
# How far the backtests count beside the usual weights. Those of a young silo show no other season.
_TRUST_IF_YOUNG, _TRUST_BY_DAY = 0.3, 0.6
_PEAK_PRIOR = 0.002  # As much evidence for repeating peaks as this share of all errors.

Share = Annotated[float, Field(ge=0, le=1)]


def best_mix(forecasts: Array, windows: Windows, scored: Array) -> tuple[float, ...]:
    """Weights for `forecasts` [forecasts, windows, leads] that sum to 1; equal if nothing is `scored`."""
    grid = (
        np.array([w for w in product(range(_STEPS + 1), repeat=len(forecasts)) if sum(w) == _STEPS]) / _STEPS
    )
    rows = tuple(index[:: len(index) // _MAX_ROWS + 1] for index in np.nonzero(scored))
    errors = (
        np.abs(grid @ forecasts[:, rows[0], rows[1]] - windows["target"][rows]) * windows["scale"][rows[0]]
    )
    # Hard periods count for less, or one Christmas would choose the weights for the whole year.
    period = np.unique(windows["origin"][rows[0]] + rows[1], return_inverse=True)[1]
    difficulty = np.bincount(period, errors.mean(axis=0)) / np.bincount(period)
    errors = (
        errors @ (1 / (difficulty + difficulty.sum() / (2 * len(difficulty) + 1) + 1e-30))[period] + 1e-30
    )
    temperature = _TEMPERATURE * (_MANY_SERIES / max(len(np.unique(windows["series"])), _MANY_SERIES)) ** 0.5
    odds = np.exp((1 - (errors / errors.min()).clip(max=99)) / temperature)
    return tuple(np.average(grid, axis=0, weights=odds).clip(0, 1).tolist())


class Blend(Settings):
    """The default is the student alone."""

    weights: tuple[Share, Share, Share, Share] = (1, 0, 0, 0)
    """In the order of `MEMBERS`."""
    peaks: Share = 0
    """How far the series' own yearly shape takes over at its sharp peaks and dips."""

    @classmethod
    def fit(
        cls, members: Array, held_out: Windows, grid: TimeGrid, *, has_trees: bool, is_young: bool
    ) -> Self:
        """`members` are the forecasts of the held-out windows. [members, windows, leads]"""
        scored = held_out["comparable"] & (held_out["mask"] > 0) & ~held_out["intermittent"][:, None]
        weights, allowed = np.zeros(len(MEMBERS)), [True, has_trees, True, True]
        weights[allowed] = best_mix(members[allowed], held_out, scored)
        usual = np.array(_USUAL_BY_DAY if grid.week > 1 else _USUAL) * allowed
        trust = _TRUST_IF_YOUNG if is_young else _TRUST_BY_DAY if grid.week > 1 else 1
        return cls(weights=tuple((trust * weights + (1 - trust) * usual / usual.sum()).clip(0, 1).tolist()))

    def fit_peaks(self, members: Array, windows: Windows) -> Self:
        """On all of the silo's windows, since the held-out ones may hold no peak.

        The student has learnt the few past peaks by heart, so its baseline stands in for it.
        """
        members = np.stack([windows["baseline"], *members[1:]])
        shares, weights = np.linspace(0, 1, 5), windows["mask"] * windows["scale"][:, None]
        candidates = [self.model_copy(update={"peaks": share}) for share in shares.tolist()]
        errors = np.array(
            [(np.abs(c.forecast(members, windows) - windows["target"]) * weights).sum() for c in candidates]
        )
        return candidates[int(np.argmin(errors + (_PEAK_PRIOR * errors[0] + 1e-300) * (1 - shares)))]

    def forecast(self, members: Array, windows: Windows) -> Array:
        """An intermittent series keeps the student's mean: its best absolute error is at zero."""
        if len(members) == 1:
            return np.asarray(members[0])
        blended = np.tensordot(np.array(self.weights, np.float32), members, 1)
        blended += self.peaks * windows["peak"] * (windows["own_shape"] - blended)
        return np.where(windows["intermittent"][:, None], members[0], blended)
