"""Rows kept in flat arrays, grouped by unit."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Texts = NDArray[np.object_]


def batches(rows: int, size: int = 1 << 16) -> Iterator[slice]:
    """So many rows in pieces, by default small enough for intermediate results to stay in the cache."""
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def computed(rows: int, dtype: DTypeLike, work: Callable[[slice], NDArray[Any]]) -> NDArray[Any]:
    """A column of which `work` gives any batch. NumPy lets a few threads share that."""
    column = np.empty(rows, dtype)

    def fill(batch: slice) -> None:
        column[batch] = work(batch)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        list(pool.map(fill, batches(rows)))
    return column


def taken(values: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[Any]:
    """`values[rows]`, on several cores."""
    return computed(len(rows), values.dtype, lambda batch: values.take(rows[batch]))


def number_texts(values: Iterable[Any]) -> tuple[Texts, NDArray[np.int32]]:
    """The distinct values as text, in order, and each value's index among them."""
    texts = [str(value) for value in values]
    distinct = sorted(set(texts))
    index = {text: code for code, text in enumerate(distinct)}
    return np.array(distinct, object), np.fromiter(map(index.__getitem__, texts), np.int32, len(texts))


def find_hashes(known: NDArray[np.uint64], hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
    """Where each hash stands in `known`, which has them all."""
    order = np.argsort(known)
    ordered = known[order]
    # A sparse table of their leading bits finds nearly all, ten times faster than the search.
    bits = min(len(known).bit_length() + 3, 24)
    table = np.zeros(1 << bits, np.int32)
    table[known >> 64 - bits] = np.arange(len(known))

    def find(batch: slice) -> NDArray[np.int32]:
        wanted = hashes[batch]
        guess = table.take((wanted >> 64 - bits).view(np.int64))
        wrong = np.flatnonzero(known.take(guess) != wanted)
        guess[wrong] = order[ordered.searchsorted(wanted[wrong])]
        return guess

    return computed(len(hashes), np.int32, find)


def sort_rows(rank: NDArray[np.int64]) -> NDArray[np.int64]:
    """Sort these ranks, none negative, in place, and say which row each came from. Ties keep their order."""
    # Sorting numbers is several times faster than `argsort`, so each rank's leading bits carry their row.
    row_bits = len(rank).bit_length()
    dropped = max(0, int(rank.max(initial=0)).bit_length() + row_bits - 63)
    rows = computed(len(rank), np.int64, lambda batch: rank[batch] >> dropped << row_bits | np.r_[batch])
    rows.sort()
    rows &= (1 << row_bits) - 1
    rank[:] = taken(rank, rows)
    if (rank[1:] < rank[:-1]).any():
        # The dropped bits decide among neighbours only, which is quick.
        rows = rows.take(rank.argsort(kind="stable"))
        rank.sort(kind="stable")
    return rows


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
