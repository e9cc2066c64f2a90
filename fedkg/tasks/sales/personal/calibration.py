"""The ensemble weights of the student's heads, which validation chooses."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from fedkg.service.settings import Settings
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.network import SOFT_LABEL_WEIGHTS
from fedkg.tasks.sales.common.windows import Windows
from fedkg.tasks.sales.personal.metrics import wape

_HEADS = len(SOFT_LABEL_WEIGHTS)
# Tuned. Candidates are averaged by a softmax of their relative errors, as picking the best would fit noise.
_TEMPERATURE = 0.02
# Tuned. Validation favours soft labels: the teacher has seen those periods, and the trial student has not.
_SOFT_LABEL_PENALTY = 0.18


class Calibration(Settings):
    shares: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(min_length=_HEADS, max_length=_HEADS)
    """Each head's weight in the forecast. The soft label itself has the rest."""

    @classmethod
    def fit_shares(cls, factors: Array, windows: Windows, *, short_history: bool) -> Self:
        """Weight blends of one head and the soft label by their errors on held-out windows.

        With under a year of history, validation cannot tell how the student will do in other seasons, so
        at least half of the forecast is the soft label.
        """
        if not np.nansum(np.abs(windows["sales"])):
            return cls(shares=(0,) * _HEADS)
        head_shares = (0.5, 0.25, 0) if short_history else (1, 0.75, 0.5, 0.25, 0)
        candidates = [cls(shares=tuple(share * head)) for head in np.eye(_HEADS) for share in head_shares]
        forecasts = (each.forecast(factors, windows) * windows["scale"][:, None] for each in candidates)
        errors = np.array([wape(windows["sales"], forecast) for forecast in forecasts]).clip(1e-9, 1e9)
        penalties = [0 if short_history else _SOFT_LABEL_PENALTY * c.soft_label_weight for c in candidates]
        weights = np.exp((1 - errors / errors.min() - penalties) / _TEMPERATURE)
        shares = np.average([each.shares for each in candidates], axis=0, weights=weights)
        return cls(shares=tuple(shares.clip(0, 1)))

    @property
    def soft_label_weight(self) -> float:
        """The teacher's whole contribution: through the heads' labels, and directly."""
        return float(np.dot(self.shares, SOFT_LABEL_WEIGHTS)) + (1 - sum(self.shares))

    def forecast(self, factors: Any, windows: Mapping[str, Any]) -> Any:
        """In units of each window's scale, from arrays or tensors."""
        factor = sum(share * factors[..., head] for head, share in enumerate(self.shares))
        return factor * windows["baseline"] + max(1 - sum(self.shares), 0) * windows["soft_label"]
