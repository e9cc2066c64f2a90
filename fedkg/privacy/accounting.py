"""Gaussian differential privacy with no sampling. Costs are in mu², and they add.

A release with noise multiplier z costs 1/z². Epsilon is derived from a cost, and never stored.
"""

import math
from functools import cache

from opacus.accountants.analysis.gdp import delta_eps_mu, eps_from_mu
from scipy.optimize import brentq

from fedkg.engine.spec import JobSpec
from fedkg.privacy.guarantee import Guarantee
from fedkg.privacy.lineage import Lineage
from fedkg.task.registry import get_task


def epsilon_of(cost: float, delta: float) -> float:
    # Opacus's root finder fails on a cost so small that delta alone covers it.
    if cost <= 0 or delta_eps_mu(eps=0, mu=math.sqrt(cost)) <= delta:
        return 0.0
    return float(eps_from_mu(mu=math.sqrt(cost), delta=delta))


@cache
def cost_of(epsilon: float, delta: float) -> float:
    """The largest mu² that stays within (epsilon, delta), erring low."""
    mu = brentq(lambda mu: delta_eps_mu(eps=epsilon, mu=mu) - delta, 1e-6, 100, xtol=1e-14)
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
