"""The secure sum: silos turn real vectors into little-endian words, and the coordinator adds them up.

All arithmetic is modulo the size of a word. A few zero words follow each vector; they are zero in
the sum too only if the masks cancelled.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedkg_crypto.errors import SecurityError
from fedkg_crypto.masks import Words

Floats = NDArray[np.float64]

CHECK_WORDS = 4
_BLOCK_WORDS = 32 * 1024


def to_words(
    vector: Floats, *, grid: float, bits: int, noise: Callable[[Floats], NDArray[np.int64]]
) -> Words:
    """Whole multiples of `grid`, plus integer noise that is centred on the fractions which they leave.

    The result is the noised vector, rounded. Rounding it first would add to the sensitivity.
    """
    words = np.zeros(len(vector) + CHECK_WORDS, f"<u{bits // 8}")
    for start in range(0, len(vector), _BLOCK_WORDS):
        steps = vector[start : start + _BLOCK_WORDS] * (1 / grid)
        whole = np.rint(steps)
        steps -= whole
        np.add(whole.astype(np.int64), noise(steps), out=words[start : start + len(steps)], casting="unsafe")
    return words


class RunningSum:
    """Takes each piece as it arrives, so its memory does not grow with the number of silos."""

    def __init__(self, size: int, *, bits: int) -> None:
        self._words = np.zeros(size + CHECK_WORDS, f"<u{bits // 8}")

    @property
    def release_bytes(self) -> int:
        return self._words.nbytes

    def add(self, piece: bytes | memoryview, offset: int = 0) -> None:
        width = self._words.itemsize
        if offset % width or len(piece) % width or not 0 <= offset <= self.release_bytes - len(piece):
            raise SecurityError("a piece of a release does not fit the sum")
        self._words[offset // width : (offset + len(piece)) // width] += np.frombuffer(
            piece, self._words.dtype
        )

    def total(self, *, grid: float) -> NDArray[np.float64]:
        if self._words[-CHECK_WORDS:].any():
            raise SecurityError("the masks did not cancel")
        total: NDArray[np.float64] = self._words[:-CHECK_WORDS].view(f"<i{self._words.itemsize}") * grid
        return total
