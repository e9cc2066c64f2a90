"""The privacy cost of a model that descends from several jobs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fedkg.engine.spec import MAX_SILOS


@dataclass(frozen=True)
class Lineage:
    """Jobs taken together: their costs in mu² add, and the lowest c holds. The default is no job."""

    cost: float = 0.0
    colluders: int = MAX_SILOS

    @classmethod
    def of(cls, parts: Iterable["Lineage"]) -> "Lineage":
        spent = [part for part in parts if part.cost > 0]
        lowest = min((part.colluders for part in spent), default=MAX_SILOS)
        return cls(math.fsum(part.cost for part in spent), lowest)
