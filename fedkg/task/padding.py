"""Lets a task round its units' inputs up to a few shapes, since only units of one shape share a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def bucket_length(length: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    step = 1 << max((length - 1).bit_length() - 2, 0)
    return -(-length // step) * step


def padded(array: NDArray[Any], length: int, axis: int = 0) -> NDArray[Any]:
    """With zeros at the end of `axis`."""
    missing = list(array.shape)
    missing[axis] = length - array.shape[axis]
    return np.concatenate([array, np.zeros(missing, array.dtype)], axis) if missing[axis] else array
