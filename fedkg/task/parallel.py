"""Runs simulated silos side by side. Threads suffice, since torch and NumPy do most of their work."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

# About a third of the work holds the interpreter's lock, so more threads would only take memory.
_MAX_THREADS = 4


@contextmanager
def parallel_map(silos: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Gives a `map` that uses the cores which torch would, each for one silo at a time."""
    import torch
    from threadpoolctl import threadpool_limits

    cores = torch.get_num_threads()
    threads = min(cores, silos, _MAX_THREADS)
    if threads < 2:
        yield map
        return
    pool = ThreadPoolExecutor(threads, "silo", torch.set_num_threads, (1,))
    # NumPy's own threads spin while they wait, which would take the other silos' cores.
    with threadpool_limits(1, "blas"):
        try:
            yield pool.map
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(cores)
