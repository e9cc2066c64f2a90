"""Users' check-ins, and the queries: the times at which their next place is asked for.

Every array has the user on its first axis, and is padded to the longest. The personal track takes many users
at once. The shared track takes one, so that no user's features can depend on another's, even by rounding.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedkg.tasks.poi.common.places import Places, position_km

Array: TypeAlias = NDArray[Any]

HISTORY_LENGTH = 256
"""A query reads at least this many of the latest check-ins."""
HOUR = 3600.0
EPOCH_WEEKDAY = 3  # 1 January 1970 was a Thursday, and Monday is 0.


def along(table: Array, columns: Array) -> Array:
    """Each row's entries in its own `columns`, as `np.take_along_axis` on axis 1 gives them, but faster."""
    starts = np.arange(0, table.shape[0] * table.shape[1], table.shape[1])[:, None]
    return table.reshape(-1, *table.shape[2:]).take(starts + columns, 0)


def compacted(values: Array, keep: Array, padding: int) -> Array:
    """Each row's kept values, moved to the front and padded."""
    counts = np.count_nonzero(keep, axis=1)
    front = np.arange(max(counts.max(), 1)) < counts[:, None]
    kept = np.full(front.shape, padding, values.dtype)
    kept[front] = values[keep]
    return kept


@dataclass(frozen=True)
class Queries:
    """The times to predict for. `hours` and `clock` are as in `History`. [users, queries]"""

    cut: Array
    """Per query: how many check-ins precede it, at least 1. It may read only those."""
    hours: Array
    clock: Array


@dataclass(frozen=True)
class History:
    """Check-ins in order of time, and the distinct places among them in order of first visit."""

    length: Array
    """Per user: how many check-ins are not padding."""
    hours: Array
    """Per check-in: hours since 1970 in UTC."""
    clock: Array
    """Per check-in: local hours since a Monday's midnight."""
    visit: Array
    """Per check-in: the index of its distinct place."""
    real: Array
    """Per distinct place: false for padding."""
    first: Array
    """Per distinct place: the check-in that first visits it. For padding, one that no query reaches."""
    own_place: Array
    """Per distinct place: its number in the user's rows, which identifies it even if `Places` lacks it."""
    place: Array
    """Per distinct place: its index in `Places`, or -1."""
    position: Array
    """Per distinct place: Cartesian coordinates in km. [users, places, 3]"""
    category: Array

    @classmethod
    def of(cls, rows: Mapping[str, Array], length: Array, places: Places) -> Self:
        """`rows` are as in a privacy unit, and padded by repeating each user's last.

        Nothing derived for a row depends on a later row.
        """
        own = rows["own_place"]
        numbers = np.broadcast_to(np.arange(own.shape[1]), own.shape)
        first_row = (own[:, :, None] == own[:, None, :]).argmax(2)
        is_first = first_row == numbers
        visit = along(np.cumsum(is_first, axis=1) - 1, first_row)
        first = compacted(numbers, is_first, own.shape[1])
        real = first < own.shape[1]
        at = first * real
        place = np.where(real, along(rows["place"], at), -1)
        listed = place >= 0
        position = places.position[place]
        if (unlisted := real & ~listed).any():
            axes = (along(rows[name], at)[unlisted] for name in ("latitude", "longitude"))
            position[unlisted] = position_km(*axes)
        hours = rows["time"] / HOUR
        return cls(
            length=length,
            hours=hours,
            clock=local_clock(hours, rows["utc_offset"], along(_solar_offset(position), visit)),
            visit=visit,
            real=real,
            first=first,
            own_place=along(own, at),
            place=place,
            position=position,
            category=np.where(listed, places.category[place], -1),
        )

    @classmethod
    def of_one(cls, rows: Mapping[str, Array], places: Places) -> Self:
        """From the last `HISTORY_LENGTH` of one user's rows."""
        latest = {name: column[None, -HISTORY_LENGTH:] for name, column in rows.items()}
        return cls.of(latest, np.array([latest["time"].shape[1]]), places)

    def queries(self, time: Array, utc_offset: Array) -> Queries:
        hours = time / HOUR
        cut = np.minimum((self.hours[:, None, :] < hours[:, :, None]).sum(2), self.length[:, None])
        latest_offset = along(self.clock - self.hours, cut - 1) - 24 * EPOCH_WEEKDAY
        return Queries(cut, hours, local_clock(hours, utc_offset, latest_offset))

    def queries_at(self, check_ins: Array) -> Queries:
        """Queries for the places of these check-ins, each of which has an earlier one."""
        hours = along(self.hours, check_ins)
        return Queries(
            (self.hours[:, None, :] < hours[:, :, None]).sum(2), hours, along(self.clock, check_ins)
        )


def local_clock(hours: Array, utc_offset: Array, default: Array) -> Array:
    clock: Array = hours + np.where(np.isnan(utc_offset), default, utc_offset / HOUR) + 24 * EPOCH_WEEKDAY
    return clock


def _solar_offset(position: Array) -> Array:
    return np.arctan2(position[..., 1], position[..., 0]) * (12 / np.pi)
