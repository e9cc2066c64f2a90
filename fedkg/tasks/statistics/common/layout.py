"""Where each query lies in the one vector that a job releases, and the state that holds its mean."""

import math
from dataclasses import dataclass

from fedkg.task.stage import State
from fedkg.tasks.statistics.common.contribution import Bounding
from fedkg.tasks.statistics.config import StatisticsSettings

STAGE = "statistics"

# Names in the shared state. They describe the mean of one cohort's releases.
TOTALS, DEVIATION, UNITS, SILOS, STEPS = (
    f"answer.{name}" for name in ("totals", "deviation", "units", "silos", "steps")
)

# The weight of a query's count of scaled-down units, beside its totals. It adds 1% to their noise.
_SCALED_WEIGHT = 0.15


@dataclass(frozen=True, kw_only=True)
class Slot:
    """A query's totals lie from `start` up to `end`, and its count of scaled-down units is at `end`."""

    bounding: Bounding
    start: int
    end: int
    gain: float
    """What its totals are multiplied by in the vector."""
    scaled_gain: float

    def scaled_share(self, state: State) -> float:
        """The released share of units that the bound scaled down."""
        count = float(state[TOTALS][self.end]) / self.scaled_gain
        return min(max(count / max(float(state[UNITS]), 1), 0.0), 1.0)


def lay_out(settings: StatisticsSettings) -> list[Slot]:
    """The queries' squared norms are their shares of the budget, so a unit's whole vector has norm 1."""
    weights, slots, start = math.fsum(query.weight for query in settings.queries), [], 0
    for query in settings.queries:
        norm = math.sqrt(query.weight / weights / (1 + _SCALED_WEIGHT * _SCALED_WEIGHT))
        end = start + query.groups * query.width
        slots.append(
            Slot(
                bounding=Bounding.of(query),
                start=start,
                end=end,
                gain=norm / query.bound,
                scaled_gain=norm * _SCALED_WEIGHT,
            )
        )
        start = end + 1
    return slots


def vector_size(settings: StatisticsSettings) -> int:
    return sum(query.groups * query.width + 1 for query in settings.queries)


def row_names(number: int) -> tuple[str, str]:
    """The names in `Unit.rows` of a query's group and measured value."""
    return f"group.{number}", f"value.{number}"
