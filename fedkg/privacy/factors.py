"""Units' gradients of a weight matrix, kept as the factors whose outer products they are the sum of.

A linear layer's gradient is the sum over a unit's rows of (output gradient) x (input). Norms come from the
factors' Gram matrices (ghost norms), and the clipped sum is one matrix product, so no unit's gradient is ever
built: Bu et al., "Differentially private optimization on large model at small cost", ICML 2023.

A matrix product's rounding would depend on all of its units. So the clipped factors are rounded to integers
first, which makes the product exact in float64. The norm that is clipped includes all that this can add.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float64]

MAX_MASS = 2**5
"""The most, in clips, that the norms of a unit's outer products in one matrix may add up to. Only products
that nearly cancel get there, and without a limit they could outgrow what float64 adds exactly."""
_ROWS_PER_PRODUCT = 512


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
    left_norms: Tensor
    right_norms: Tensor
    """Both [units, rows]."""
    squared_norms: Tensor
    """[units], and never below the true value."""

    @classmethod
    def of(cls, start: int, shape: tuple[int, int], left: Tensor, right: Tensor, used: Tensor) -> Self:
        """Norms are taken over the whole batch, so that their rounding depends on no other unit.

        Values pass through float32, whose squares and products can neither overflow nor vanish in float64.
        """
        right, rows = right.float().double(), right.shape[1]
        right_gram = _gram(right)
        if left.is_floating_point():
            left_gram = _gram(left := left.float().double())
        else:
            left_gram = (left[:, :, None] == left[:, None, :]).double()
        left_norms, right_norms = (gram.diagonal(0, 1, 2).sqrt() for gram in (left_gram, right_gram))
        # The terms may cancel, so the error is relative to their sizes and not to their sum.
        error = (sum(shape) + rows * rows + 8) * 2.0**-52 * (left_norms * right_norms).sum(1).square()
        squared_norms = (left_gram * right_gram).sum((1, 2)) + error
        kept = (each.index_select(0, used) for each in (left, right, left_norms, right_norms, squared_norms))
        return cls(start, shape, *kept)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    @property
    def is_lookup(self) -> bool:
        return not self.left.is_floating_point()

    @property
    def masses(self) -> Floats:
        """[units, rows]: the norm of each outer product."""
        return (self.left_norms * self.right_norms).numpy(force=True)

    def gradient(self, unit: int) -> Tensor:
        left, right = self.left[unit], self.right[unit]
        return right.new_zeros(self.shape).index_add_(0, left, right) if self.is_lookup else left.T @ right


def _gram(factor: Tensor) -> Tensor:
    if factor.shape[1] == 1:
        return torch.linalg.vector_norm(factor, dim=2, keepdim=True).square()  # type: ignore[no-any-return]
    return factor @ factor.mT


@dataclass(frozen=True)
class Gradients:
    """Some units' gradients. The parameters that have no `factors` are written out in `dense`, in order."""

    dense: Tensor
    factors: Sequence[Factors] = ()

    def __len__(self) -> int:
        return len(self.dense)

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
                flat[each.span] = each.gradient(unit).flatten()
            yield flat


def norm_bounds(squared_dense: Floats, factors: Sequence[Factors], limit: float, quantum: float) -> Floats:
    """For each unit, a b such that its gradient times min(1, limit / b), once rounded, is within `limit`.

    `ProductSum` scales both factors of an outer product of mass m to the norm sqrt(c m / quantum), where c
    is the clipping factor, and rounds each value by at most 1/2. That moves the product by at most
    sqrt(c m quantum) (sqrt(height) + sqrt(width)) / 2 + quantum sqrt(height width) / 4.
    """
    squared, squared_slope, offset, heaviest = squared_dense, 0.0 * squared_dense, 0.0, 0.0 * squared_dense
    for each in factors:
        masses, (height, width) = each.masses, map(math.sqrt, each.shape)
        squared = squared + each.squared_norms.numpy(force=True)
        heaviest = np.maximum(heaviest, _row_sums(masses))
        if each.is_lookup:
            offset += masses.shape[1] * quantum * width / 2
        else:
            offset += masses.shape[1] * quantum * height * width / 4
            squared_slope = squared_slope + np.square(
                _row_sums(np.sqrt(masses * quantum)) * (height + width) / 2
            )
    # The largest c with c norm + sqrt(c) slope + offset <= limit.
    room = np.float64(max(limit - offset, 0))
    inverse_root = (np.sqrt(squared_slope) + np.sqrt(squared_slope + 4 * np.sqrt(squared) * room)) / (
        2 * room
    )
    bounds: Floats = np.maximum(limit * np.square(inverse_root), heaviest / MAX_MASS)
    return bounds


def _row_sums(values: Floats) -> Floats:
    """NumPy adds each row of a C-ordered array alike, however many rows there are."""
    return np.ascontiguousarray(values).sum(1)  # type: ignore[no-any-return]


class ProductSum:
    """Adds units' scaled gradients of one matrix to `total`, as multiples of `quantum` if there is one."""

    def __init__(self, total: Floats, quantum: float | None) -> None:
        self._total, self._quantum = torch.from_numpy(total), quantum
        self._lefts: list[Floats] = []
        self._rights: list[Floats] = []

    def add(self, factors: Factors, scales: Floats) -> None:
        """It overwrites the factors. Units whose scale is 0 take the same work as the others."""
        left, right = factors.left.numpy(force=True), factors.right.numpy(force=True)
        masses = factors.masses
        finite = np.isfinite(_row_sums(masses))
        scales = np.broadcast_to((scales / (self._quantum or 1.0))[:, None], masses.shape)
        if factors.is_lookup:
            rows = torch.from_numpy(self._scaled(right, scales, finite))
            self._total.index_add_(0, torch.from_numpy(left.ravel()), rows, alpha=self._quantum or 1.0)
            return
        balanced = np.sqrt(scales * masses)
        for waiting, factor, norms in (
            (self._lefts, left, factors.left_norms),
            (self._rights, right, factors.right_norms),
        ):
            stretch = np.divide(balanced, norms.numpy(force=True), np.zeros(masses.shape), where=balanced > 0)
            waiting.append(self._scaled(factor, stretch, finite))
        if sum(map(len, self._lefts)) >= _ROWS_PER_PRODUCT:
            self.flush()

    def _scaled(self, factor: Floats, scales: Floats, finite: NDArray[np.bool_]) -> Floats:
        factor *= scales[:, :, None]
        factor[~finite] = 0
        if self._quantum:
            np.rint(factor, out=factor)
        return factor.reshape(-1, factor.shape[2])

    def flush(self) -> None:
        if self._lefts:
            left, right = (
                torch.from_numpy(each[0] if len(each) == 1 else np.concatenate(each))
                for each in (self._lefts, self._rights)
            )
            self._total.addmm_(left.T, right, alpha=self._quantum or 1.0)
            self._lefts, self._rights = [], []
