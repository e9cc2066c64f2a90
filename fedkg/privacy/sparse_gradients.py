"""One sparse gradient per unit, from the task's own formula."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import RefusedError
from fedkg.privacy.batching import UnitBatch
from fedkg.privacy.device import CPU
from fedkg.privacy.faults import OnFault, raise_unless_the_units_own
from fedkg.task.stage import SparseGradient

Sparse = tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64], NDArray[Any]]


def sparse_gradients(
    query: SparseGradient, batches: Iterable[UnitBatch], on_fault: OnFault
) -> Iterator[Sparse]:
    """([units, k] indices, values, losses, keys) by batch. A unit that cannot be computed is left out."""
    for batch in batches:
        try:
            yield _gradients(query, batch)
        except Exception as error:
            raise_unless_the_units_own(error)
            if len(batch.used) > 1:
                yield from sparse_gradients(query, batch.halves(), on_fault)
            else:
                on_fault(error)


def _gradients(query: SparseGradient, batch: UnitBatch) -> Sparse:
    index, values, losses = (tensor.numpy(force=True) for tensor in query.gradient(batch.to(CPU)))
    if index.ndim != 2 or values.shape != index.shape or not losses.shape == index.shape[:1] == (len(batch),):
        raise RefusedError("a sparse gradient is [units, k] indices, as many values, and [units] losses")
    used = batch.used
    index = index[used].astype(np.int64, casting="same_kind", copy=False)
    return index, values[used].astype(np.float64), losses[used].astype(np.float64), batch.keys[used]
