"""One user's check-ins, and the queries: the times at which their next place is asked for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedkg.tasks.poi.common.places import Places, position_km

Array: TypeAlias = NDArray[Any]

# A query reads at least the latest HISTORY_LENGTH check-ins. Windows start at multiples of STRIDE, so that
# neighbouring queries can share one.
HISTORY_LENGTH = 256
STRIDE = 64
HOUR = 3600.0
EPOCH_WEEKDAY = 3  # 1 January 1970 was a Thursday, and Monday is 0.


@dataclass(frozen=True)
class Queries:
    """The times to predict for. `hours` and `clock` are as in `History`."""

    cut: Array
    """Per query: how many check-ins precede it, at least 1. It may read only those."""
    hours: Array
    clock: Array

    def __len__(self) -> int:
        return len(self.cut)


@dataclass(frozen=True)
class History:
    """Check-ins in order of time, and the distinct places among them in order of first visit."""

    hours: Array
    """Per check-in: hours since 1970 in UTC."""
    clock: Array
    """Per check-in: local hours since a Monday's midnight."""
    visit: Array
    """Per check-in: the index of its distinct place."""
    first: Array
    """Per distinct place: the check-in that first visits it."""
    own_place: Array
    """Per distinct place: its number in the user's rows, which identifies it even if `Places` lacks it."""
    place: Array
    """Per distinct place: its index in `Places`, or -1."""
    position: Array
    """Per distinct place: Cartesian coordinates in km. [places, 3]"""
    category: Array

    @classmethod
    def of(cls, rows: Mapping[str, Array], places: Places) -> Self:
        """`rows` are those of a privacy unit. Nothing derived for a row depends on a later row."""
        own_place, first, visit = np.unique(rows["own_place"], return_index=True, return_inverse=True)
        order = np.argsort(first)
        first = first[order]
        place = rows["place"][first]
        listed = place >= 0
        position = position_km(rows["latitude"][first], rows["longitude"][first])
        position = np.where(listed[:, None], places.position[place], position)
        visit = np.argsort(order)[visit]
        hours = rows["time"] / HOUR
        return cls(
            hours=hours,
            clock=local_clock(hours, rows["utc_offset"], _solar_offset(position)[visit]),
            visit=visit,
            first=first,
            own_place=own_place[order],
            place=place,
            position=position,
            category=np.where(listed, places.category[place], -1),
        )

    def queries(self, time: Array, utc_offset: Array) -> Queries:
        hours = time / HOUR
        cut = np.searchsorted(self.hours, hours)
        latest_offset = (self.clock - self.hours)[cut - 1] - 24 * EPOCH_WEEKDAY
        return Queries(cut, hours, local_clock(hours, utc_offset, latest_offset))


def local_clock(hours: Array, utc_offset: Array, default: Array) -> Array:
    clock: Array = hours + np.where(np.isnan(utc_offset), default, utc_offset / HOUR) + 24 * EPOCH_WEEKDAY
    return clock


def _solar_offset(position: Array) -> Array:
    return np.arctan2(position[:, 1], position[:, 0]) * (12 / np.pi)


def latest(rows: Mapping[str, Array]) -> dict[str, Array]:
    """The last `HISTORY_LENGTH` of a user's rows."""
    return {name: column[-HISTORY_LENGTH:] for name, column in rows.items()}


def windows(rows: Mapping[str, Array], time: Array) -> Iterator[tuple[dict[str, Array], Array]]:
    """Bounded slices of a user's rows, each with the indices of the times that it serves.

    A time with no check-in before it is in none of them.
    """
    cut = np.searchsorted(rows["time"], time)
    start = np.where(cut > 0, np.maximum(cut - HISTORY_LENGTH, 0) // STRIDE * STRIDE, -1)
    for begin in np.unique(start[start >= 0]):
        served = np.flatnonzero(start == begin)
        for chunk in range(0, len(served), HISTORY_LENGTH):
            some = served[chunk : chunk + HISTORY_LENGTH]
            end = cut[some].max()
            yield {name: column[begin:end] for name, column in rows.items()}, some
