"""Lets a task round its units' inputs up to a few shapes, since only units of one shape share a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def bucket_length(length: int, longest: int) -> int:
    """The shortest of `longest`, a quarter of it, a sixteenth and so on that holds `length`.

    Few buckets are quicker than tight ones, because each shape needs batches of its own.
    """
    while longest > 1 and (shorter := -(-longest // 4)) >= length:
        longest = shorter
    return longest


def padded(array: NDArray[Any], length: int, axis: int = 0) -> NDArray[Any]:
    """With zeros at the end of `axis`."""
    missing = list(array.shape)
    missing[axis] = length - array.shape[axis]
    return np.concatenate([array, np.zeros(missing, array.dtype)], axis) if missing[axis] else array
