"""Units' gradients of a weight matrix, kept as the factors whose outer products they are the sum of.

A linear layer's gradient is the sum over a unit's rows of (output gradient) x (input). Norms come from the
factors' Gram matrices (ghost norms), and the clipped sum is one matrix product, so no unit's gradient is ever
built: Bu et al., "Differentially private optimization on large model at small cost", ICML 2023.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csc_array
from torch import Tensor

Floats = NDArray[np.float64]
Computed: TypeAlias = tuple["Gradients", Tensor, NDArray[np.uint64]]
"""Some units' gradients, losses and keys."""

# Between these, a row can be squared and scaled in float32. What underflows is far below the rounding error.
_LEAST_NORM, _GREATEST_NORM = 2.0**-45, 2.0**60
# Up to this many values in a unit's factors, float32's error bound takes about 0.1% of the clip at most.
_MAX_IN_FLOAT32 = 1 << 15
# Tuned. The number of units also keeps `ClippedSum` from outgrowing its bits between two carries.
_ENOUGH_VALUES, _ENOUGH_UNITS = 1 << 20, 1 << 10


@dataclass(frozen=True)
class Factors:
    """Unit u's gradient is `left[u].T @ right[u]`."""

    start: int
    """Where the matrix begins in the flat gradient."""
    shape: tuple[int, int]
    left: Tensor
    """[units, rows, shape[0]]; or for an embedding [units, rows] indices, which stand for one-hot rows."""
    right: Tensor
    """[units, rows, shape[1]]"""
    from_grams: Tensor | None
    """For a linear layer's several rows, `squares`."""
    has_bias: bool = False
    """The last column is a bias's gradient, which follows all of the others in the flat gradient."""

    @classmethod
    def of(
        cls,
        start: int,
        shape: tuple[int, int],
        left: Tensor,
        right: Tensor,
        used: Tensor | None,
        *,
        has_bias: bool = False,
    ) -> Self:
        """Gram matrices are taken over the whole batch, so that their rounding depends on no other unit."""
        right, squares = right.float(), None
        if left.is_floating_point():
            left = left.float()
            if left.shape[1] > 1:
                squares = _gram_squares(left, right, _precision(shape, right))
        if used is not None:
            left, right = left.index_select(0, used), right.index_select(0, used)
            squares = None if squares is None else squares.index_select(0, used)
        return cls(start, shape, left, right, squares, has_bias)

    def parts(self, flat: Tensor) -> list[tuple[slice, Tensor]]:
        """The columns of the matrix, and of any bias, with their view of a flat gradient."""
        (height, width), own = self.shape, flat[self.span]
        if not self.has_bias:
            return [(slice(None), own.view(height, width))]
        return [(slice(-1), own[:-height].view(height, -1)), (slice(-1, None), own[-height:, None])]

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    @property
    def is_lookup(self) -> bool:
        return not self.left.is_floating_point()

    @cached_property
    def sides(self) -> tuple[Tensor, Tensor]:
        """On the CPU. A unit's rows at one index are added into the first, which makes them orthogonal."""
        left, right = self.left.cpu(), self.right.cpu()
        if not self.is_lookup:
            return left, right
        cells = (left.numpy() + np.arange(len(left))[:, None] * self.shape[0]).ravel()
        _, firsts, which = np.unique(cells, return_index=True, return_inverse=True)
        # SciPy adds one row after another, so each unit's in its own order.
        ones, columns = np.ones(len(cells), np.float32), np.arange(len(cells) + 1)
        merging = csc_array((ones, firsts[which], columns), shape=(len(cells), len(cells)))
        return left, torch.from_numpy(merging @ right.flatten(0, 1).numpy()).view(right.shape)

    @cached_property
    def squares(self) -> Floats:
        """[units, 2 rows + 1]: the squared norms of left's rows, of right's, and of the gradient."""
        if self.from_grams is not None:
            return self.from_grams.numpy(force=True)
        kind = np.float32 if self._in_float32 else np.float64
        right = squared_rows(self.sides[1], kind)
        left = np.ones_like(right) if self.is_lookup else squared_rows(self.sides[0], kind)
        return np.column_stack([left, right, (left * right).sum(1)])

    @property
    def _in_float32(self) -> bool:
        return self.right.shape[2] <= _MAX_IN_FLOAT32 if self.is_lookup else _is_small(self.shape, self.right)

    @property
    def _error(self) -> float:
        """Of a product of two Gram entries, relative to its four rows' norms, and with room to spare.

        A dot product of n terms, in any order, is off by at most n u / (1 - n u) times its two norms, where u
        is the unit roundoff.
        """
        terms = self.shape[1] if self.is_lookup else sum(self.shape)
        roundoff = 2.0**-24 if self._in_float32 else 2.0**-53
        return 1.01 * terms * roundoff + (self.left.shape[1] ** 2 + 8) * 2.0**-52

    @cached_property
    def row_norms(self) -> Floats:
        """[2, units, rows]: of left, then of right. Never below the true value; a huge one is infinite."""
        norms = np.sqrt(self.squares[:, :-1]).reshape(len(self.left), 2, -1).swapaxes(0, 1)
        return np.where(norms > _GREATEST_NORM, math.inf, np.maximum(norms, _LEAST_NORM) * (1 + self._error))

    @cached_property
    def masses(self) -> Floats:
        """[units, rows]: the norm of each outer product."""
        return np.ascontiguousarray(self.row_norms[0] * self.row_norms[1])

    @cached_property
    def total_masses(self) -> Floats:
        return self.masses.sum(1)  # type: ignore[no-any-return]

    @property
    def squared_norms(self) -> Floats:
        """[units], and never below the true value.

        The terms may cancel, so the error is relative to their sizes and not to their sum.
        """
        return self.squares[:, -1] + self._error * np.square(self.total_masses)

    def gradient(self, unit: int) -> Tensor:
        left, right = self.left[unit], self.right[unit].double()
        if self.is_lookup:
            return right.new_zeros(self.shape).index_add_(0, left, right)
        return left.double().T @ right


def _is_small(shape: tuple[int, int], right: Tensor) -> bool:
    return right.shape[1] * sum(shape) <= _MAX_IN_FLOAT32


def _precision(shape: tuple[int, int], right: Tensor) -> torch.dtype:
    """Of Gram matrices. Only MKL's float32 is sure not to be TF32 or bfloat16, which settings can choose."""
    backends: Any = torch.backends
    unlowered = backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
    plain = (
        right.is_cpu and backends.mkl.is_available() and unlowered and not torch.is_autocast_enabled("cpu")
    )
    return torch.float32 if plain and _is_small(shape, right) else torch.float64


def _gram_squares(left: Tensor, right: Tensor, kind: torch.dtype) -> Tensor:
    left_gram, right_gram = (torch.bmm(each, each.mT).double() for each in (left.to(kind), right.to(kind)))
    whole = (left_gram * right_gram).sum((1, 2))[:, None]
    return torch.cat([left_gram.diagonal(0, 1, 2), right_gram.diagonal(0, 1, 2), whole], 1)


def squared_rows(values: Tensor, kind: type[np.floating[Any]] = np.float64) -> Floats:
    """NumPy adds each row of a C-ordered array alike, however many rows there are."""
    squares: Floats = np.square(values.numpy(), dtype=kind, order="C").sum(-1).astype(np.float64)
    return squares


@dataclass(frozen=True)
class Gradients:
    """Some units' gradients. The parameters that have no `factors` are written out in `dense`, in order."""

    dense: Tensor
    factors: Sequence[Factors] = ()

    def __len__(self) -> int:
        return len(self.dense)

    @cached_property
    def values(self) -> int:
        return self.dense.numel() + sum(each.left.numel() + each.right.numel() for each in self.factors)

    def dense_spans(self) -> Iterator[tuple[slice, slice]]:
        """Each run of columns of `dense`, and its place in the flat gradient."""
        column = place = 0
        for each in self.factors:
            yield slice(column, column := column + each.start - place), slice(place, each.start)
            place = each.span.stop
        yield slice(column, None), slice(place, place + self.dense.shape[1] - column)

    def __iter__(self) -> Iterator[Tensor]:
        """Each unit's flat gradient, for checks."""
        for unit, dense in enumerate(self.dense):
            flat = dense.new_empty(len(dense) + sum(math.prod(each.shape) for each in self.factors))
            for columns, span in self.dense_spans():
                flat[span] = dense[columns]
            for each in self.factors:
                for columns, part in each.parts(flat):
                    part.copy_(each.gradient(unit)[:, columns])
            yield flat


def _joined(parts: Sequence[Gradients]) -> Gradients:
    def join(*matrices: Factors) -> Factors:
        left, right = torch.cat([m.left for m in matrices]), torch.cat([m.right for m in matrices])
        grams = [m.from_grams for m in matrices if m.from_grams is not None]
        return replace(matrices[0], left=left, right=right, from_grams=torch.cat(grams) if grams else None)

    dense = torch.cat([each.dense for each in parts])
    return Gradients(dense, list(map(join, *(each.factors for each in parts))))


def gathered(batches: Iterable[Computed]) -> Iterator[Computed]:
    """Joins small batches of factors, which would otherwise take longer in Python than in arithmetic."""
    waiting: dict[object, list[Computed]] = defaultdict(list)

    def take(layout: object) -> Computed:
        gradients, losses, keys = zip(*waiting.pop(layout), strict=True)
        return _joined(gradients), torch.cat(losses), np.concatenate(keys)

    for batch in batches:
        gradients, losses, _ = batch
        if not gradients.factors or gradients.values >= _ENOUGH_VALUES:
            yield batch
            continue
        layout = losses.dtype, *((each.start, each.shape, each.left.shape[1:]) for each in gradients.factors)
        waiting[layout].append(batch)
        parts = [each for each, _, _ in waiting[layout]]
        if sum(each.values for each in parts) >= _ENOUGH_VALUES or sum(map(len, parts)) >= _ENOUGH_UNITS:
            yield take(layout)
    yield from map(take, list(waiting))
