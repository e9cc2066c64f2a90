"""Offsets from UTC, with daylight saving."""

from datetime import UTC, timedelta
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.service.names import find_zone
from fedkg.tables.dates import EPOCH

# Clocks change only on the quarter hour, so one look-up serves every time within it.
_QUARTER = 900


def named_zone(name: str) -> ZoneInfo:
    if not (zone := find_zone(name)):
        raise InputError(f"--timezone {name}: no such zone; use a name like Europe/Paris")
    return zone


def zone_offsets(zone: ZoneInfo, seconds: NDArray[np.float64], *, local: bool) -> NDArray[np.float64]:
    """The zone's offset at each UTC or local time. A local time that occurs twice is the first."""
    if not len(seconds):
        return seconds
    quarters = seconds.astype(np.int64) // _QUARTER
    first = int(quarters.min())
    quarters -= first
    offsets = np.zeros(quarters.max() + 1)
    offsets[quarters] = np.nan
    for quarter in np.flatnonzero(np.isnan(offsets)).tolist():
        moment = EPOCH + timedelta(seconds=(first + quarter) * _QUARTER)
        there = moment.replace(tzinfo=zone) if local else moment.replace(tzinfo=UTC).astimezone(zone)
        offsets[quarter] = (there.utcoffset() or timedelta()).total_seconds()
    return offsets[quarters]
