"""Clips each unit's vector and adds the vectors up.

A unit's vector is its gradient or statistic followed by three *meters*, which are diagnostics for the
dashboard: a count of 1, its loss, and whether it was clipped. Each has a fixed share of the clip norm.

Every value is rounded towards zero, to a multiple of a power of two. Sums of such values are exact in
float64, so the order of addition does not matter, and one unit moves the sum by exactly its own vector.
Gradients that are kept as factors are rounded to a finer power of two, as `products.py` describes.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedkg.privacy.batching import Encoded
from fedkg.privacy.factors import Floats, Gradients, squared_rows
from fedkg.privacy.faults import OnFault
from fedkg.privacy.gradients import trainable
from fedkg.privacy.products import Encoding, ProductSum, norm_bounds
from fedkg.task.stage import METER_WEIGHT, Gradient, Inputs, Query, Statistic, Total

Flags = NDArray[np.bool_] | bool

_METERS = 3
_STATISTICS_AT_ONCE = 1024
# Of float64's 53 bits, this leaves 28 for the number of units: more than a table may have rows.
_PRECISION_BITS = 25
# Covers the rounding error in a norm of up to 2**29 values, and the two of scaling in float32.
_NORM_MARGIN = 1 - 2.0**-22
# Products of factors have these bits. The 18 that are left hold the units since the last carry, and the
# terms of one matrix product: 512 rows of at most 8 clips each.
_FINE_BITS, _UNITS_PER_CARRY = 35, 1 << 16
# Past 2**18 clips, joining the carried bits and the ranks' sums rounds, each time by 2**-53 of the sum.
# This covers that too, for 2**28 units on 250 ranks.
_FINE_MARGIN = 1 - 2.0**-16


def vector_size(query: Query) -> int:
    if not isinstance(query, Gradient):
        return query.size + _METERS
    return sum(parameter.numel() for parameter in trainable(query.module)) + _METERS


def whole_clip(clip: float) -> float:
    """The largest norm of a unit's vector with its meters."""
    return clip * math.sqrt(1 + _METERS * METER_WEIGHT * METER_WEIGHT)


class ClippedSum:
    """`clipping` is off only for the baselines of `simulate`."""

    def __init__(self, query: Query, clip: float, on_fault: OnFault, *, clipping: bool = True) -> None:
        self._sum = np.zeros(vector_size(query))
        self._clip, self._on_fault, self._clipping = clip, on_fault, clipping
        self._quantum = 2.0 ** (math.ceil(math.log2(clip)) - _PRECISION_BITS)
        self._fine_quantum = self._quantum * 2.0 ** (_PRECISION_BITS - _FINE_BITS)
        may_factor = isinstance(query, Gradient) and not query.hooks
        self._limit = clip * (_FINE_MARGIN if may_factor else _NORM_MARGIN)
        self._products: dict[object, ProductSum] = {}
        self._carried: Floats | None = None
        self._units_since_carry = 0

    @property
    def total(self) -> Floats:
        for product in self._products.values():
            product.flush()
        return self._sum if self._carried is None else self._sum + self._carried

    def add_gradients(
        self, gradients: Gradients, losses: NDArray[np.floating], counted: Flags = True
    ) -> None:
        """Gradients, which it overwrites, [units] losses as parts of the largest, and which units count."""
        dense = gradients.dense.detach().to("cpu", torch.float32)
        norms = np.sqrt(squares := squared_rows(dense))
        if gradients.factors:
            norms = norm_bounds(squares, gradients.factors, self._limit, self._fine_quantum)
        scales = self._weigh(norms, losses.astype(np.float64), counted)
        vectors = dense.numpy()
        vectors[scales == 0] = 0
        scales *= counted
        if self._clipping:
            dense *= torch.from_numpy(scales / self._quantum).float()[:, None]
            summed = np.trunc(vectors, out=vectors).sum(0, np.float64) * self._quantum
        else:
            summed = (vectors * scales[:, None]).sum(0)
        for columns, span in gradients.dense_spans():
            self._sum[span] += summed[columns]
        for each in gradients.factors:
            encoding = Encoding.of(each, self._limit, self._fine_quantum) if self._clipping else None
            key = each.start, each.shape, encoding
            if key not in self._products:
                self._products[key] = ProductSum(self._sum, each, encoding)
            self._products[key].add(each, scales)
        self._units_since_carry += len(gradients)
        if self._units_since_carry >= _UNITS_PER_CARRY:
            self._carry()

    def _carry(self) -> None:
        """Moves the sum's high bits aside, so that it keeps room for the fine ones."""
        high = self._rounded(self._sum).copy()
        self._sum -= high
        self._carried = high if self._carried is None else self._carried + high
        self._units_since_carry = 0

    def add_statistics(
        self, units: Iterator[Encoded], counts: Callable[[NDArray[np.uint64]], Flags] = lambda _: True
    ) -> None:
        """`counts` says, from their keys, which units count."""
        while some := list(islice(units, _STATISTICS_AT_ONCE)):
            index, values = (np.concatenate([u.inputs[name] for u in some]) for name in ("index", "value"))
            owner = np.repeat(np.arange(len(some)), [len(unit.inputs["index"]) for unit in some])
            counted = counts(np.array([unit.key for unit in some], np.uint64))
            self._add_sparse(owner, index, values, np.zeros(len(some)), counted)

    def add_sparse_gradients(
        self, index: NDArray[np.int64], values: Floats, losses: Floats, counted: Flags = True
    ) -> None:
        """[units, k] indices and values. The rest is as for `add_gradients`."""
        owner = np.repeat(np.arange(len(index)), index.shape[1])
        self._add_sparse(owner, index.ravel(), values.ravel(), losses, counted)

    def _add_sparse(
        self, owner: NDArray[Any], index: NDArray[Any], values: Floats, losses: Floats, counted: Flags
    ) -> None:
        owner, index, values = _merged(owner, index, values, len(self._sum) - _METERS)
        norms = np.sqrt(np.bincount(owner, np.square(values), len(losses)))
        factors = self._weigh(norms, losses, counted) * counted
        np.add.at(self._sum, index, self._rounded(factors[owner] * np.nan_to_num(values)))

    def _weigh(self, norms: Floats, losses: Floats, counted: Flags) -> Floats:
        """Adds the units' meters. Gives the factor that clips each vector, or 0 where it is not finite."""
        finite = np.isfinite(norms) & np.isfinite(losses)
        if not finite.all():
            self._on_fault(ValueError("it is not finite"))
        limit = self._limit if self._clipping else math.inf
        meters = (np.array([finite, losses.clip(0, 1), norms > limit]) * counted)[:, finite]
        self._sum[-_METERS:] += self._rounded(meters * (METER_WEIGHT * self._clip)).sum(1)
        factors = finite.astype(np.float64)
        np.divide(limit, norms, out=factors, where=finite & (norms > limit))
        return factors

    def _rounded(self, values: Floats) -> Floats:
        return np.trunc(values / self._quantum) * self._quantum if self._clipping else values


def sparse_vector(inputs: Inputs) -> Inputs:
    """Raises unless each index has one value. Otherwise the next units' values would be shifted."""
    index = inputs["index"].astype(np.int64, casting="same_kind", copy=False)
    value = inputs["value"].astype(np.float64, casting="same_kind", copy=False)
    if index.ndim != 1 or index.shape != value.shape:
        raise ValueError("a statistic's index and value must be flat arrays of one length")
    return {"index": index, "value": value}


def _merged(
    owner: NDArray[Any], index: NDArray[Any], values: Floats, size: int
) -> tuple[NDArray[Any], NDArray[Any], Floats]:
    """(unit, index, value), with each unit's values at one index added up, or its norm would be understated.

    An index out of range makes the unit's vector not finite, and so zero.
    """
    values = np.where((index < 0) | (index >= size), math.nan, values)
    index = index.clip(0, size - 1)
    cells = owner * size + index
    if (cells[1:] > cells[:-1]).all():
        return owner, index, values
    # Stable, so that a unit's values are added up in its own order.
    order = np.argsort(cells, kind="stable")
    first = np.diff(cells[order], prepend=-1) > 0
    return (
        owner[order[first]],
        index[order[first]],
        np.bincount(first.cumsum() - 1, values[order]).astype(np.float64),
    )


def read_total(query: Query, summed: Floats, clip: float, deviation: float) -> Total:
    units, loss, clipped = (summed[-_METERS:] / (METER_WEIGHT * clip)).tolist()
    return Total(
        vector=torch.from_numpy(summed[:-_METERS]).float(),
        deviation=deviation,
        units=units,
        loss=0.0 if isinstance(query, Statistic) else loss * query.max_loss,
        clipped=clipped,
    )
