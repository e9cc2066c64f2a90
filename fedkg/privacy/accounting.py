"""Gaussian differential privacy with no sampling. Costs are in mu², and they add.

A release with noise multiplier z costs 1/z². Epsilon is derived from a cost, and never stored.
"""

import math
from functools import cache

from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from fedkg.engine.spec import JobSpec
from fedkg.privacy.guarantee import Guarantee
from fedkg.privacy.lineage import Lineage
from fedkg.task.registry import get_task


def _delta_at(epsilon: float, mu: float) -> float:
    """The exact curve of a Gaussian mechanism. Opacus has it too, but would load torch into every command."""
    return float(ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)))


def epsilon_of(cost: float, delta: float) -> float:
    mu = math.sqrt(max(cost, 0))
    if not mu or _delta_at(0, mu) <= delta:
        return 0.0
    return float(brentq(lambda epsilon: _delta_at(epsilon, mu) - delta, 0, cost / 2 + 10 * mu))


@cache
def cost_of(epsilon: float, delta: float) -> float:
    """The largest mu² that stays within (epsilon, delta), erring low."""
    mu = brentq(lambda mu: _delta_at(epsilon, mu) - delta, 1e-6, 100, xtol=1e-14)
    return float(mu**2 * (1 - 1e-11))


def guarantee_of(spec: JobSpec, cost: float, delta: float | None = None) -> Guarantee:
    """What `cost` of this job amounts to, at the job's delta or a silo's own."""
    delta = delta or spec.delta
    unit = get_task(spec.task).unit
    return Guarantee(epsilon=epsilon_of(cost, delta), delta=delta, unit=unit, colluders=spec.colluders)


def lineage_guarantee(lineage: Lineage, *, delta: float, unit: str) -> Guarantee:
    return Guarantee(
        epsilon=epsilon_of(lineage.cost, delta), delta=delta, unit=unit, colluders=lineage.colluders
    )
