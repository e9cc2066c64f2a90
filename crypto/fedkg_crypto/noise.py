"""Gaussian noise from a cryptographic stream that the operating system keys. It takes no seed."""

import os

import numpy as np
from numpy.typing import NDArray

from fedkg_crypto.masks import key_stream

# Box-Muller on 64-bit draws cannot go further out than sqrt(2 ln 2^65) deviations.
LARGEST_DEVIATE = 9.5


def rounded_gaussian(centres: NDArray[np.float64], deviation: float) -> NDArray[np.int64]:
    """Drawn in float64, then rounded, so that no trace of floating-point spacing is left to read.

    The centres are fractions, since a large one would take bits from the draw.
    """
    count = len(centres)
    pairs = (count + 1) // 2
    draws = np.frombuffer(key_stream(os.urandom(32)).update(bytes(16 * pairs)), "<u8").reshape(2, pairs)
    noise = _box_muller(draws, deviation).ravel()[:count]
    noise += centres
    return np.rint(noise, out=noise).astype(np.int64)


def _box_muller(draws: NDArray[np.uint64], deviation: float) -> NDArray[np.float64]:
    """[2, pairs] of each. Cosine and sine come from the half angle's tangent, which NumPy vectorises."""
    radius = draws[0] + 0.5
    radius *= 2.0**-64
    np.log(radius, out=radius)
    radius *= -2 * deviation * deviation
    np.sqrt(radius, out=radius)
    noise = np.empty(draws.shape)
    square, tangent = noise
    np.multiply(draws[1].view("<i8"), np.pi * 2.0**-64, out=tangent)
    np.square(np.tan(tangent, out=tangent), out=square)
    radius /= 1 + square
    # cos = (1 - t²) / (1 + t²) and sin = 2t / (1 + t²)
    np.subtract(1, square, out=square)
    tangent *= 2
    noise *= radius
    return noise
