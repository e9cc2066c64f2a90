"""Offsets from UTC, with daylight saving."""

from datetime import UTC, timedelta
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.dates import EPOCH

# Clocks change only on the quarter hour, so one look-up serves every time within it.
_QUARTER = 900


def find_zone(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return None


def named_zone(name: str) -> ZoneInfo:
    if not (zone := find_zone(name)):
        raise InputError(f"--timezone {name}: no such zone; use a name like Europe/Paris")
    return zone


def zone_offsets(zone: ZoneInfo, seconds: NDArray[np.float64], *, local: bool) -> NDArray[np.float64]:
    """The zone's offset at each UTC or local time. A local time that occurs twice is the first."""
    quarters, index = np.unique(seconds // _QUARTER, return_inverse=True)
    offsets = []
    for quarter in quarters.tolist():
        moment = EPOCH + timedelta(seconds=quarter * _QUARTER)
        there = moment.replace(tzinfo=zone) if local else moment.replace(tzinfo=UTC).astimezone(zone)
        offsets.append((there.utcoffset() or timedelta()).total_seconds())
    return np.array(offsets, float)[index]
