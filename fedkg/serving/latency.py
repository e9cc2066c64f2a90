"""A Prometheus histogram in shared memory, so that any of a server's processes can answer for all."""

import mmap
import threading
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0, 5.0)


class Latency(Collector):
    """Make it before forking. Each process then counts in a row of its own."""

    def __init__(self, workers: int = 1) -> None:
        # A count for each bound, one for the rest, and the sum.
        shape = workers, len(_BOUNDS) + 2
        self._rows = np.frombuffer(mmap.mmap(-1, 8 * shape[0] * shape[1])).reshape(shape)
        self._lock = threading.Lock()
        self.worker = 0

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            seconds, row = time.perf_counter() - began, self._rows[self.worker]
            with self._lock:
                row[bisect_left(_BOUNDS, seconds)] += 1
                row[-1] += seconds

    def collect(self) -> Iterator[Metric]:
        *counts, seconds = self._rows.sum(0).tolist()
        buckets = list(zip([*map(str, _BOUNDS), "+Inf"], accumulate(counts), strict=True))
        name, meaning = "fedkg_serve_request_duration_seconds", "Time to answer a request or a batch."
        yield HistogramMetricFamily(name, meaning, buckets, seconds)
