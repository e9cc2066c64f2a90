"""Gaussian noise from a cryptographic stream that the operating system keys. It takes no seed."""

import os

import numpy as np
from numpy.typing import NDArray

from fedkg_crypto.masks import key_stream

# Box-Muller on 64-bit draws cannot go further out than sqrt(2 ln 2^65) deviations.
LARGEST_DEVIATE = 9.5


def rounded_gaussian(count: int, deviation: float) -> NDArray[np.int64]:
    """Drawn in float64, then rounded, so that no trace of floating-point spacing is left to read."""
    pairs = (count + 1) // 2
    draws = np.frombuffer(key_stream(os.urandom(32)).update(bytes(16 * pairs)), "<u8").reshape(2, pairs)
    uniform = (draws + 0.5) / 2.0**64
    radius, angle = deviation * np.sqrt(-2 * np.log(uniform[0])), 2 * np.pi * uniform[1]
    noise: NDArray[np.float64] = np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])
    return noise[:count].round().astype(np.int64)
