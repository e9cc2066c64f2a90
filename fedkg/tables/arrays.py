"""Rows kept in flat arrays, grouped by unit."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Texts = NDArray[np.object_]
Mask = NDArray[np.bool_]


def number_texts(values: Iterable[Any]) -> tuple[Texts, NDArray[np.int32]]:
    """The distinct values as text, in order, and each value's index among them."""
    texts = [str(value) for value in values]
    index = {text: code for code, text in enumerate(sorted(set(texts)))}
    return np.array(list(index), object), np.fromiter(map(index.__getitem__, texts), np.int32, len(texts))


def owners(starts: NDArray[np.int64]) -> NDArray[np.int32]:
    """Each row's group, where group `i` has the rows from `starts[i]` up to `starts[i + 1]`."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))


def group_starts(owner: NDArray[Any], groups: int) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """Which groups have rows, and where those start once the rows are sorted by group."""
    sizes = np.bincount(owner, minlength=groups)
    return sizes > 0, np.concatenate([[0], np.cumsum(sizes[sizes > 0])]).astype(np.int64)


def drop_unused(names: Texts, codes: NDArray[np.int32]) -> tuple[Texts, NDArray[np.int32]]:
    """Remove the names that no code points to. The code -1 stays."""
    used = np.zeros(len(names) + 1, bool)
    used[codes] = True
    renumbered = np.cumsum(used, dtype=np.int32) - 1
    renumbered[-1] = -1
    return names[used[:-1]], renumbered[codes]


def commonest(owner: NDArray[Any], value: NDArray[Any]) -> NDArray[np.int64]:
    """For each owner that has rows, in order, its most frequent value; the least of them in a tie."""
    span = int(value.max(initial=0)) + 2
    pairs, counts = np.unique(owner.astype(np.int64) * span + value + 1, return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs // span))]
    return np.asarray(pairs[np.diff(pairs // span, prepend=-1) > 0] % span - 1)
