"""Which of a query's groups a row is in. It follows from the row's own cells and the job alone."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedkg.task.base import ColumnKind
from fedkg.tasks.statistics.config import Areas, Grouping, Query, Time, Values

Codes = NDArray[np.int64]

_DAY_S = 86_400


class Columns(Protocol):
    def __len__(self) -> int: ...

    def column(self, name: str, kind: ColumnKind) -> NDArray[Any]: ...

    def index_in(self, name: str, values: Sequence[str]) -> Codes:
        """Each row's place among the values of a text column, or -1."""


def group_of(query: Query, columns: Columns) -> Codes:
    """Each row's group, with the last of `by` changing fastest, or -1 for a row that is in none."""
    group = np.zeros(len(columns), np.int64)
    for grouping in query.by:
        code = _codes(grouping, columns)
        group = np.where((group < 0) | (code < 0), -1, group * len(grouping.labels) + code)
    return group


def bin_of(values: NDArray[Any], edges: NDArray[Any]) -> Codes:
    """Values beyond the edges go into the first or last bin."""
    return np.searchsorted(edges[1:-1], values, side="right").astype(np.int64)


def _codes(grouping: Grouping, columns: Columns) -> Codes:
    column = columns.column
    if isinstance(grouping, Areas):
        return _area_codes(grouping, column("latitude", "number"), column("longitude", "number"))
    if isinstance(grouping, Values):
        return columns.index_in(grouping.name, grouping.values)
    values = column(grouping.name, grouping.kind)
    if isinstance(grouping, Time):
        return _time_codes(grouping, values)
    inside = (grouping.low <= values) & (values <= grouping.high)
    return np.where(inside, bin_of(values, np.array(grouping.boundaries())), -1)


def _area_codes(grouping: Areas, latitude: NDArray[Any], longitude: NDArray[Any]) -> Codes:
    codes = np.full(len(latitude), -1, np.int64)
    for code, box in reversed(list(enumerate(grouping.areas.values()))):
        (south, north), (west, east) = box.latitude, box.longitude
        codes[(south <= latitude) & (latitude < north) & (west <= longitude) & (longitude < east)] = code
    return codes


def _time_codes(grouping: Time, clock: NDArray[Any]) -> Codes:
    days, seconds = np.divmod(np.nan_to_num(clock).astype(np.int64), _DAY_S)
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    match grouping.part:
        case "hour":
            codes = seconds // 3600
        case "weekday":
            codes = (days + 3) % 7  # 1970 began on a Thursday.
        case "day":
            codes = days - months.astype("datetime64[D]").astype(np.int64)
        case "month":
            codes = months.astype(np.int64) % 12
        case "quarter":
            codes = months.astype(np.int64) % 12 // 3
        case None:
            edges = np.array(grouping.edges, "datetime64[D]").astype(np.int64)
            codes = np.where(days < edges[-1], edges.searchsorted(days, side="right") - 1, -1)
    return np.where(np.isnan(clock), -1, codes)
