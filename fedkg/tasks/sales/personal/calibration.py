"""What validation decides: the mix of true and soft labels, and the width of the intervals."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from fedkg.service import settings as base
from fedkg.tasks.sales.common import network
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.windows import Windows
from fedkg.tasks.sales.personal.metrics import wape

COVERAGE = 0.8
_LEANS = (0.0, 0.25, 0.5, 0.75, 1.0)
# A candidate whose error is this much above the best gets 1/e of its weight. Picking one would chase noise.
_NEAR = 0.02
# Validation flatters the soft labels: the teacher has read those periods, and the final student will have.
_HANDICAP = 0.18

Share = Annotated[float, Field(ge=0, le=1)]


class Choices(base.Settings):
    shares: tuple[Share, ...] = Field(min_length=len(network.MIXES), max_length=len(network.MIXES))
    """The weight in the forecast of the student's output for each mix. The soft label itself has the rest."""
    stretch: float = Field(default=1, gt=0)
    """The factor on the interval's reach."""

    @classmethod
    def mixed_on(cls, factors: Array, seen: Windows, *, young: bool) -> Self:
        """Weigh the mixes by their errors on windows that the student did not learn from.

        A `young` silo has under a year to learn from. Validation cannot tell how its student will do in the
        seasons to come, so at least half of its forecast is the soft label.
        """
        outputs = np.eye(len(network.MIXES))
        if not np.nansum(np.abs(seen["sales"])):
            return cls(shares=(0,) * len(outputs))
        leans = [lean for lean in _LEANS if lean >= 0.5 or not young]
        candidates = [cls(shares=tuple((1 - lean) * output)) for output in outputs for lean in leans]
        errors = np.array([each._error(factors, seen) for each in candidates])
        handicaps = np.array([0 if young else _HANDICAP * each.soft_label_weight for each in candidates])
        weights = np.exp((1 - errors / errors.min() - handicaps) / _NEAR)
        shares = np.average([each.shares for each in candidates], axis=0, weights=weights)
        return cls(shares=tuple(shares.clip(0, 1)))

    @property
    def lean(self) -> float:
        return 1 - sum(self.shares)

    @property
    def soft_label_weight(self) -> float:
        """All that the teacher adds: through the student's labels, and directly."""
        return float(np.dot(self.shares, network.MIXES)) + self.lean

    def forecast(self, factors: Any, seen: Mapping[str, Any]) -> Any:
        """In units of each window's scale, from arrays or tensors."""
        factor = sum(share * factors[..., output] for output, share in enumerate(self.shares))
        return factor * seen["baseline"] + max(self.lean, 0) * seen["soft"]

    def _error(self, factors: Array, seen: Windows) -> float:
        return wape(seen["sales"], self.forecast(factors, seen) * seen["scale"][:, None]) + 1e-9

    def calibrated_on(self, factors: Array, seen: Windows) -> Self:
        """With the least stretch whose intervals cover enough of these windows' sales."""
        scale = seen["scale"][:, None]
        errors = np.maximum(seen["sales"], 0) - self.forecast(factors, seen) * scale
        reach = network.reach(factors, seen["baseline"][..., None])
        needed = np.abs(errors) / (np.where(errors < 0, reach[..., 0], reach[..., 1]) * scale + 1e-30)
        needed = needed[np.isfinite(errors)]
        if not len(needed):
            return self
        # A few figures say little, so they only move the stretch part of the way from 1.
        trust = len(needed) / (len(needed) + 20)
        stretch = float(np.clip(np.quantile(needed, COVERAGE), 0.25, 8) ** trust)
        return self.model_copy(update={"stretch": stretch})
