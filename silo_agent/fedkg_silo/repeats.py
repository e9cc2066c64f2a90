"""Limits how often a coordinator can make a silo read or encode its units again.

That work is kept only for one job and one stage, and costs no budget. By switching back and forth, a
coordinator could time it thousands of times, and average one unit's part out of the jitter.
"""

import time
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.refusal import Refusal

# Resuming a job after another has run takes two: its data, and its stage.
MAX_REPEATS_PER_DAY = 100
_DAY_S = 86_400


class Repeats:
    def __init__(self) -> None:
        self._latest: Hashable = None
        self._done: set[Hashable] = set()
        self._times: deque[float] = deque(maxlen=MAX_REPEATS_PER_DAY)

    @contextmanager
    def limited(self, work: Hashable) -> Iterator[None]:
        """`work` is a repeat if it was done before, and other work has taken its place since."""
        repeat = work != self._latest and work in self._done
        if repeat and len(self._times) == self._times.maxlen and time.monotonic() - self._times[0] < _DAY_S:
            raise Refusal(wire.TOO_MANY_JOBS, "the coordinator keeps going back to earlier jobs or stages")
        yield
        self._latest = work
        self._done.add(work)
        if repeat:
            self._times.append(time.monotonic())
