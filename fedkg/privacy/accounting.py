"""Gaussian differential privacy with no sampling. Costs are in mu², and they add.

A release with noise multiplier z costs 1/z². Epsilon is derived from a cost, and never stored.
"""

import math
from collections.abc import Callable
from functools import cache

from fedkg.engine.spec import JobSpec
from fedkg.privacy.guarantee import Guarantee
from fedkg.privacy.lineage import Lineage
from fedkg.task.registry import get_task

# Past this, the normal tail nears the least float, and the series for its Mills ratio is good to 12 digits.
_FAR_TAIL = 30


def _tail(x: float) -> float:
    return math.erfc(x / math.sqrt(2)) / 2


def _delta_at(epsilon: float, mu: float) -> float:
    """The exact curve of a Gaussian mechanism. Loading Opacus or SciPy for it would slow every command."""
    near, far = epsilon / mu - mu / 2, epsilon / mu + mu / 2
    if far < _FAR_TAIL:
        return _tail(near) - math.exp(epsilon) * _tail(far)
    mills_ratio = sum(term * (1 / far) ** (2 * n + 1) for n, term in enumerate((1, -1, 3, -15, 105)))
    return _tail(near) - math.exp(-near * near / 2) / math.sqrt(2 * math.pi) * mills_ratio


def _last_safe(is_safe: Callable[[float], bool], safe: float, unsafe: float) -> float:
    """Bisection, down to neighbouring floats."""
    while min(safe, unsafe) < (middle := (safe + unsafe) / 2) < max(safe, unsafe):
        safe, unsafe = (middle, unsafe) if is_safe(middle) else (safe, middle)
    return safe


def epsilon_of(cost: float, delta: float) -> float:
    mu = math.sqrt(max(cost, 0))
    if not mu or _delta_at(0, mu) <= delta:
        return 0.0
    # Delta is below the normal tail at 40, and so below any float.
    return _last_safe(lambda epsilon: _delta_at(epsilon, mu) <= delta, cost / 2 + 40 * mu, 0)


@cache
def cost_of(epsilon: float, delta: float) -> float:
    """The largest mu² that stays within (epsilon, delta), erring low."""
    return _last_safe(lambda mu: _delta_at(epsilon, mu) <= delta, 0, 100) ** 2 * (1 - 1e-11)


def guarantee_of(spec: JobSpec, cost: float, delta: float | None = None) -> Guarantee:
    """What `cost` of this job amounts to, at the job's delta or a silo's own."""
    delta = delta or spec.delta
    unit = get_task(spec.task).unit
    return Guarantee(epsilon=epsilon_of(cost, delta), delta=delta, unit=unit, colluders=spec.colluders)


def lineage_guarantee(lineage: Lineage, *, delta: float, unit: str) -> Guarantee:
    return Guarantee(
        epsilon=epsilon_of(lineage.cost, delta), delta=delta, unit=unit, colluders=lineage.colluders
    )
