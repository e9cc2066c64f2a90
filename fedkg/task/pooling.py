"""Pools a statistic over jobs by inverse-variance weights: a Kalman filter with one state for each element.

Two things differ between jobs, apart from noise. The number of units does, so totals are compared per unit.
And the units do, so the earlier estimate is trusted less by the drift that the two jobs' difference shows.
It reads only released totals, so it costs no budget.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fedkg.task.stage import COORDINATOR_ONLY, State

# A difference counts only as far as it exceeds this many standard errors.
_SIGNIFICANT = 2.0
# Noise alone hardly ever takes an element this many deviations from zero.
_CLEAR = 4.0
# Keeps the precision finite in the baselines that have no noise.
_MIN_DEVIATION = 1e-6


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A noisy sum over `units` units, in float64."""

    total: Tensor
    precision: Tensor
    """Each element's inverse variance. It is zero where nothing is known."""
    units: float
    units_deviation: float

    @classmethod
    def of(cls, total: Tensor, deviation: float, *, units: float, units_deviation: float) -> Self:
        precision = torch.full_like(total, max(deviation, _MIN_DEVIATION) ** -2, dtype=torch.float64)
        return cls(total=total.double(), precision=precision, units=units, units_deviation=units_deviation)

    @classmethod
    def stored(cls, state: State, name: str) -> Self | None:
        prefix = _prefix(name)
        if prefix + "total" not in state:
            return None
        units, units_deviation = state[prefix + "units"].tolist()
        total, precision = state[prefix + "total"], state[prefix + "precision"]
        return cls(total=total, precision=precision, units=units, units_deviation=units_deviation)

    def as_state(self, name: str) -> State:
        prefix, units = _prefix(name), torch.tensor([self.units, self.units_deviation], dtype=torch.float64)
        return {prefix + "total": self.total, prefix + "precision": self.precision, prefix + "units": units}

    def reindexed(self, source: Tensor) -> Self:
        """`source` is each element's earlier index, or -1 for one that is new."""
        total, precision = (each[source] * (source >= 0) for each in (self.total, self.precision))
        return replace(self, total=total, precision=precision)

    def with_one_deviation(self) -> tuple[Tensor, float]:
        """The total, and one deviation for all its elements: their median.

        A noisier element, such as a new one, would pass for a signal. It is scaled down until its noise has
        that deviation, unless it stands clear of its own.
        """
        known = self.precision[self.precision > 0]
        if not len(known):
            return torch.zeros_like(self.total), 0.0
        deviation, inverse = float(known.median()) ** -0.5, self.precision.sqrt()
        clear = ((self.total * inverse).abs() - _CLEAR + 1).clamp(0, 1)
        scaled = self.total * (deviation * inverse).clamp(max=1)
        return scaled.lerp(self.total, clear), deviation

    def _scaled(self, factor: float) -> Self:
        return replace(self, total=self.total * factor, precision=self.precision / factor**2)


def pooled(earlier: Estimate | None, new: Estimate | None) -> Estimate | None:
    """Both estimates together, as a sum over the larger number of units.

    The larger, because units that have run out of budget leave the releases but stay in the silos' tables,
    and a silo subtracts its own units' part from this sum.
    """
    if earlier is None or new is None:
        return earlier or new
    before, now, units_deviation = _unit_counts(earlier, new)
    units = max(before, now)
    earlier, new = earlier._scaled(units / before), new._scaled(units / now)
    prior = earlier.precision / (1 + earlier.precision * _drift(earlier, new))
    precision = prior + new.precision
    total = earlier.total.lerp(new.total, (new.precision / precision).nan_to_num())
    return Estimate(total=total, precision=precision, units=units, units_deviation=units_deviation)


def _prefix(name: str) -> str:
    return f"{COORDINATOR_ONLY}{name}_estimate."


def _unit_counts(earlier: Estimate, new: Estimate) -> tuple[float, float, float]:
    """Both counts, drawn together as far as noise explains their difference, and the larger's deviation."""
    first, second = (max(each.units_deviation, _MIN_DEVIATION) ** 2 for each in (earlier, new))
    variance, change = first + second, new.units - earlier.units
    noise = min(_SIGNIFICANT**2 * variance / (change**2 + _MIN_DEVIATION), 1)
    before = earlier.units + noise * change * first / variance
    now = new.units - noise * change * second / variance
    larger = first if before > now else second
    floor = max(before, now, 1) * _MIN_DEVIATION
    return max(before, floor), max(now, floor), (larger * (1 - noise * larger / variance)) ** 0.5


def _drift(earlier: Estimate, new: Estimate) -> Tensor:
    """The variance of each element's true change, by the method of moments among elements of like size.

    Size is that of the inverse-variance mean, which is independent of the noise in the difference.
    """
    both = (earlier.precision > 0) & (new.precision > 0)
    first, second = earlier.precision[both], new.precision[both]
    size = (first * earlier.total[both] + second * new.total[both]).abs() / (first + second).sqrt()
    group, noise = size.clamp(min=1).log2().long(), 1 / first + 1 / second
    excess = group.bincount((new.total - earlier.total)[both].square() - noise)
    standard_error = group.bincount(2 * noise.square()).sqrt()
    drift = torch.zeros_like(new.total)
    drift[both] = ((excess - _SIGNIFICANT * standard_error).clamp(min=0) / group.bincount())[group].double()
    return drift
