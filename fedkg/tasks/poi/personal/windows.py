"""Bounded slices of users' rows, and batches of similar slices, so that little of a batch is padding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedkg.tasks.poi.common.history import HISTORY_LENGTH, Array, History
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.own_places import OwnPlaces

STRIDE = 64
"""Windows start at multiples of this, so that neighbouring requests can share one."""
MAX_REQUESTS = 128
"""In one window."""
# Tuned: a batch's tables then about fit the processor's cache, and calls into NumPy take little of its time.
_BATCH_QUERIES, _BATCH_PLACES, _BATCH_USERS = 256, 1024, 128


@dataclass(frozen=True)
class Windows:
    """Each has the table's rows from `begin` up to `end`, and serves `count` queries."""

    begin: Array
    end: Array
    count: Array

    def __getitem__(self, some: Array) -> "Windows":
        return Windows(self.begin[some], self.end[some], self.count[some])

    def batches(self, table: CheckIns, scale: int = 1) -> Iterator[Array]:
        """The windows' numbers. With few candidates for each query, `scale` allows that many more queries."""
        bounds = zip(self.begin.tolist(), self.end.tolist(), strict=True)
        places = [len(set(table.place[begin:end].tolist())) for begin, end in bounds]
        order, counts = (
            np.lexsort((np.array(places), np.ceil(np.log2(self.count) * 1.5))),
            self.count.tolist(),
        )
        first = most_places = most_queries = 0
        for number, window in enumerate(order.tolist()):
            most_places, most_queries = max(most_places, places[window]), max(most_queries, counts[window])
            users = number - first + 1
            full = users * most_queries > scale * _BATCH_QUERIES or users * most_places > _BATCH_PLACES
            if number > first and (full or users > _BATCH_USERS):
                yield order[first:number]
                first, most_places, most_queries = number, places[window], counts[window]
        if len(order):
            yield order[first:]

    def history(self, table: CheckIns, own_places: OwnPlaces, some: Array) -> History:
        length = self.end[some] - self.begin[some]
        return History.of(
            own_places.rows_at(table, runs(self.begin[some], length)), length, own_places.places
        )


def runs(begin: Array, length: Array) -> Array:
    """A row of consecutive numbers from each `begin`, padded by repeating its last."""
    numbers: Array = begin[:, None] + np.minimum(np.arange(length.max()), length[:, None] - 1)
    return numbers


def latest_windows(table: CheckIns, users: Array) -> Windows:
    end = table.starts[users + 1]
    return Windows(np.maximum(table.starts[users], end - HISTORY_LENGTH), end, np.ones_like(end))


def request_windows(begin: Array, end: Array, group: Array) -> tuple[Windows, Array]:
    """For requests that may read the rows from `begin` up to `end`. Only those of one `group` share a window.

    Also gives the requests that have any rows: the first window's, then the second's, and so on.
    """
    start = begin + np.maximum(end - begin - HISTORY_LENGTH, 0) // STRIDE * STRIDE
    served = np.lexsort((end, start, group))
    served = served[(end > begin)[served]]
    opens = (np.diff(start[served], prepend=-1) != 0) | (np.diff(group[served], prepend=-1) != 0)
    numbers = np.arange(len(served))
    first = np.flatnonzero((numbers - np.maximum.accumulate(numbers * opens)) % MAX_REQUESTS == 0)
    count = np.diff(first, append=len(served))
    return Windows(start[served[first]], end[served[first + count - 1]], count), served
