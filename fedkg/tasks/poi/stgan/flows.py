"""The structure of the map and the week: moves between regions, and check-ins by hour and by weekday.

A region is a run of home cells. Times are solar, as everywhere in the generator.
"""

import numpy as np

from fedkg.tasks.poi.common.history import EPOCH_WEEKDAY, Array
from fedkg.tasks.poi.stgan.spatial_index import CELLS, SpatialIndex

VALUES = "flows.values"
DEVIATION = "flows.deviation"
"""Of the noise in each entry of `VALUES`."""

REGIONS = 32
WEEK = 168
MOVES, HOURS, DAYS = slice(0, 1024), slice(1024, 1072), slice(1072, 1079)
"""The parts of the vector: from region to region; hours on workdays and at weekends; weekdays."""
SIZE = DAYS.stop
HOUR_ENTRY = HOURS.start + np.arange(WEEK) % 24 + 24 * (np.arange(WEEK) >= 5 * 24)
DAY_ENTRY = DAYS.start + np.arange(WEEK) // 24
"""For each hour of the week, its entry in that part."""
# Tuned. Each part has at most this norm, and a user with few check-ins adds less.
_NORMS = np.array([0.85, 0.45, 0.27])
_FULL_WEIGHT = 3.0
_PART = np.repeat(np.arange(3), [part.stop - part.start for part in (MOVES, HOURS, DAYS)])


def region_of(index: SpatialIndex, place: Array) -> Array:
    region: Array = index.cell[place] * REGIONS // CELLS
    return region


def hour_of_week(time: Array, longitude: Array) -> Array:
    """From Monday's first hour."""
    hour: Array = (np.floor((time + 240 * longitude) / 3600).astype(np.int64) + 24 * EPOCH_WEEKDAY) % WEEK
    return hour


def entries(user: Array, place: Array, time: Array, index: SpatialIndex) -> tuple[Array, Array]:
    """Users' sparse vectors as (index, value), from their check-ins at catalogue places, by user and time."""
    region, hour, moved = (
        region_of(index, place),
        hour_of_week(time, index.longitude[place]),
        np.diff(user) == 0,
    )
    entry = np.concatenate([(region[:-1] * REGIONS + region[1:])[moved], HOUR_ENTRY[hour], DAY_ENTRY[hour]])
    keys, counts = np.unique(np.concatenate([user[1:][moved], user, user]) * SIZE + entry, return_counts=True)
    user, entry = np.divmod(keys, SIZE)
    part = user * len(_NORMS) + _PART[entry]
    norms = np.maximum(np.sqrt(np.bincount(part, np.square(counts))), _FULL_WEIGHT)
    return entry, (counts * _NORMS[_PART[entry]] / norms[part]).astype(np.float32)
