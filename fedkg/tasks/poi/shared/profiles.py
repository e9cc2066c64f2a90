"""The released profiles at the coordinator, pooled by place with earlier jobs'."""

import numpy as np
import torch
from torch import Tensor

from fedkg.task.earlier import Earlier
from fedkg.task.pooling import Estimate, pooled
from fedkg.task.stage import COORDINATOR_ONLY, METER_WEIGHT, State
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.place_profiles import COLUMNS, MAX_PLACES, popular_places
from fedkg.tasks.poi.common.running_mean import releases_key
from fedkg.tasks.poi.common.state_keys import DEVIATION, PROFILES, PROFILES_DEVIATION, UNITS

_NAME = "profiles"
_PLACES = f"{COORDINATOR_ONLY}profiles.places"
"""The place of each of the estimate's rows, or -1 for one that has left the catalogue."""


def carried_over(earlier: Earlier, catalog: Catalog) -> State:
    estimate = Estimate.stored(earlier.state, _NAME)
    if estimate is None:
        return {}
    before = earlier.context.public.ids[earlier.state[_PLACES].numpy()]
    return {**estimate.as_state(_NAME), _PLACES: torch.from_numpy(catalog.find(before))}


def pooled_with_earlier(state: State) -> State:
    popular, earlier, own = popular_places(state), Estimate.stored(state, _NAME), None
    if earlier is not None:
        row_of = {place: row for row, place in enumerate(state[_PLACES].tolist())}
        earlier = earlier.reindexed(_cells(np.array([row_of.get(place, -1) for place in popular.tolist()])))
    if releases_key(PROFILES) in state:
        units, spread = float(state[UNITS]), float(state[DEVIATION]) / METER_WEIGHT
        own = Estimate.of(
            state[PROFILES], float(state[PROFILES_DEVIATION]), units=units, units_deviation=spread
        )
        own = own.reindexed(_cells(np.arange(len(popular))))
    if (estimate := pooled(earlier, own)) is None:
        return state
    values, deviation = estimate.with_one_deviation()
    return {
        **state,
        **estimate.as_state(_NAME),
        _PLACES: torch.from_numpy(popular),
        PROFILES: values.float(),
        PROFILES_DEVIATION: torch.tensor(deviation),
    }


def _cells(rows: Array) -> Tensor:
    """The entries of these rows, with -1 for the row -1 and for the padding."""
    rows = np.pad(rows, (0, MAX_PLACES - len(rows)), constant_values=-1)[:, None]
    return torch.from_numpy(np.where(rows < 0, -1, rows * COLUMNS + np.arange(COLUMNS)).ravel())
