"""The released counts at the coordinator: their mean over a job's steps, pooled with earlier jobs'."""

import numpy as np
import torch

from fedkg.task.earlier import Earlier
from fedkg.task.pooling import Estimate, pooled
from fedkg.task.stage import METER_WEIGHT, State, Total
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.running_mean import releases_key, running_mean
from fedkg.tasks.poi.common.state_keys import COUNTS, DEVIATION, UNITS
from fedkg.tasks.poi.common.statistics import COLUMNS

_NAME = "counts"
_RELEASES = releases_key(COUNTS)


def with_total(state: State, total: Total) -> State:
    state = running_mean(state, total, COUNTS, DEVIATION)
    return {**state, UNITS: state[UNITS] + (total.units - state[UNITS]) / state[_RELEASES]}


def carried_over(earlier: Earlier, catalog: Catalog) -> State:
    """The earlier counts, by place id and category name."""
    estimate = Estimate.stored(earlier.state, _NAME) or _own_estimate(earlier.state)
    if estimate is None:
        return {}
    before: Catalog = earlier.context.public
    numbers = {name: number for number, name in enumerate(before.categories)}
    category = np.array([numbers.get(name, -1) for name in catalog.categories], int)[:, None]
    table = np.where(category < 0, -1, len(before) + category * COLUMNS + np.arange(COLUMNS))
    source = np.concatenate([before.find(catalog.ids), table.ravel()])
    return estimate.reindexed(torch.from_numpy(source)).as_state(_NAME)


def pooled_with_earlier(state: State) -> State:
    """`UNITS` stays this job's own count, since later stages size their samples and steps by it."""
    earlier, own = Estimate.stored(state, _NAME), _own_estimate(state)
    if earlier is None or (estimate := pooled(earlier, own)) is None:
        return state
    counts, deviation = estimate.with_one_deviation()
    state = {**state, **estimate.as_state(_NAME), COUNTS: counts.float(), DEVIATION: torch.tensor(deviation)}
    return state if own else {**state, UNITS: torch.tensor(estimate.units)}


def _own_estimate(state: State) -> Estimate | None:
    """None if every step was lost."""
    if _RELEASES not in state:
        return None
    deviation, units = float(state[DEVIATION]), float(state[UNITS])
    return Estimate.of(state[COUNTS], deviation, units=units, units_deviation=deviation / METER_WEIGHT)
