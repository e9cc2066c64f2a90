"""Adds up units' clipped factors exactly.

A matrix product's rounding would depend on all of its units. So each row of the factors is rounded to
integers first: the narrower factor's at a fixed norm, in 16 bits, and the wider one's in 16 or 24, with the
rest of the scale. Their product is then the same in any order and by any kernel. The norm that is clipped
includes all that the rounding can add.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkg.privacy.factors import Factors, Floats

MAX_MASS = 2**5
"""The most, in clips, that the norms of a unit's outer products in one matrix may add up to. Only products
that nearly cancel get there, and without a limit they could outgrow what float64 adds exactly."""

# The norm of a narrow row, which fits in 2 signed bytes with room to round.
_NARROW = 127 << 8
# For a unit of several rows, the most that one outer product may weigh, in clips.
_MAX_ROW_MASS = 7.75
# Scaling two factors in float32 rounds four times by 2**-24. Rounding to an integer moves a value by 1/2,
# and flushing a denormal number by less than the rest.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 2.0**-21, 0.501
# Sums of this many products of bytes stay under 2**24, so are exact even in a kernel that ends in float32.
_ROWS_PER_PRODUCT = 512
# A product of bytes is padded to a multiple of this many rows, so that each of its sizes can be tried first.
_ROW_STEP = 128
# Trying a wider matrix would take more memory than a step.
_MAX_TRIED_WIDTH = 1 << 15


@dataclass(frozen=True)
class Encoding:
    """How the factors of one matrix become integers, for units of one shape."""

    quantum: float
    """What a product of 1 stands for. It is a multiple of the sum's."""
    wide_bytes: int

    @classmethod
    def of(cls, factors: Factors, limit: float, quantum: float) -> Self:
        """A unit's only row weighs at most a clip, and no other adds to its error, so it needs fewer bits."""
        if factors.is_lookup:
            return cls(quantum, 0)
        wide_bytes, mass = (2, 1.0) if factors.left.shape[1] == 1 else (3, _MAX_ROW_MASS)
        return cls(quantum * math.ceil(mass * limit / cls(quantum, wide_bytes).heaviest_row), wide_bytes)

    @property
    def heaviest_row(self) -> float:
        """The largest norm of an outer product whose wide row fits in its bytes."""
        return self.quantum * _NARROW * (127 << 8 * (self.wide_bytes - 1))


def norm_bounds(squared_dense: Floats, factors: Sequence[Factors], limit: float, quantum: float) -> Floats:
    """For each unit, a b such that its gradient times c = min(1, limit / b), once rounded, is within `limit`.

    With q the encoding's quantum, an outer product of mass m becomes q (W + w)(N + n)ᵀ. Here |N| <= _NARROW,
    |W| <= c m / (q _NARROW), and w and n are rounding errors. It is off by at most q |W| |n| + q |w| |N + n|:
    c times a slope, plus an offset. Rows' errors add up, and those of different matrices are orthogonal.
    """
    squared, squared_offset = squared_dense, 0.0
    squared_slope = least = np.zeros_like(squared_dense)
    for each in factors:
        encoding = Encoding.of(each, limit, quantum)
        slope, offset = _RELATIVE_ERROR, _ABSOLUTE_ERROR * encoding.quantum * math.sqrt(each.shape[1])
        if not each.is_lookup:
            narrow, wide = map(math.sqrt, sorted(each.shape))
            slope += _ABSOLUTE_ERROR * narrow / _NARROW
            offset = _ABSOLUTE_ERROR * encoding.quantum * wide * (_NARROW + narrow)
            least = np.maximum(least, each.masses.max(1) * (limit / encoding.heaviest_row))
        least = np.maximum(least, each.total_masses / MAX_MASS)
        squared = squared + each.squared_norms
        squared_slope = squared_slope + np.square(slope * each.total_masses)
        squared_offset += (offset * each.masses.shape[1]) ** 2
    room = np.float64(max(limit - math.sqrt(squared_offset), 0))
    bounds: Floats = np.maximum((np.sqrt(squared) + np.sqrt(squared_slope)) * (limit / room), least)
    return bounds


class ProductSum:
    """Adds units' scaled factors of one matrix to a flat `total`, rounded if there is an encoding."""

    def __init__(self, total: Floats, like: Factors, encoding: Encoding | None) -> None:
        self._parts, self._shape, self._encoding = like.parts(torch.from_numpy(total)), like.shape, encoding
        self._quantum = encoding.quantum if encoding else 1.0
        self._narrow_side = int(like.shape[1] <= like.shape[0])
        self._filled = 0

    @cached_property
    def _waiting(self) -> list[Tensor]:
        """For each side, [digits, rows, width]. The digits are bytes, or else one float64."""
        digits, kind = [1, 1], torch.float64
        if self._encoding and has_byte_kernel(self._shape):
            digits, kind = [self._encoding.wide_bytes] * 2, torch.int8
            digits[self._narrow_side] = 2
        shapes = zip(digits, self._shape, strict=True)
        return [torch.empty(count, _ROWS_PER_PRODUCT, width, dtype=kind) for count, width in shapes]

    def add(self, factors: Factors, scales: Floats) -> None:
        """Units whose scale is 0 take the same work as the others."""
        (left, right), finite = factors.sides, np.isfinite(factors.total_masses)
        scales = scales[:, None] / self._quantum
        if factors.is_lookup:
            rows = self._scaled(right, scales, finite).double().mul_(self._quantum)
            self._parts[0][1].index_add_(0, left.flatten(), rows)
            return
        norms = factors.row_norms[self._narrow_side] / _NARROW
        stretches = (scales * norms, 1 / norms) if self._narrow_side else (1 / norms, scales * norms)
        sides = [self._scaled(*each, finite) for each in zip((left, right), stretches, strict=True)]
        done = 0
        while count := min(len(sides[0]) - done, _ROWS_PER_PRODUCT - self._filled):
            for waiting, side in zip(self._waiting, sides, strict=True):
                _write_digits(side[done : done + count], waiting[:, self._filled : self._filled + count])
            done, self._filled = done + count, self._filled + count
            if self._filled == _ROWS_PER_PRODUCT:
                self.flush()

    def _scaled(self, factor: Tensor, scales: Floats, finite: NDArray[np.bool_]) -> Tensor:
        """Each operation is correctly rounded, so none depends on a value's position."""
        factor = factor * torch.from_numpy(scales.astype(np.float32)[:, :, None])
        values = factor.numpy()
        values[~finite] = 0
        if self._encoding:
            np.rint(values, out=values)
        return factor.flatten(0, 1)

    def flush(self) -> None:
        if not self._filled:
            return
        (lefts, rights), rows, self._filled = self._waiting, self._filled, 0
        if lefts.is_floating_point():
            for columns, part in self._parts:
                part.addmm_(lefts[0, :rows].T, rights[0, :rows, columns], alpha=self._quantum)
            return
        lefts, rights = (each[:, : rows + -rows % _ROW_STEP] for each in (lefts, rights))
        lefts[:, rows:] = 0
        # Long multiplication, one place after another.
        for place in range(len(lefts) + len(rights) - 1):
            digits = range(max(place + 1 - len(rights), 0), min(place + 1, len(lefts)))
            products = (torch._int_mm(lefts[digit].T, rights[place - digit]) for digit in digits)
            summed = reduce(Tensor.add_, products)
            for columns, part in self._parts:
                part.add_(summed[:, columns], alpha=self._quantum * 256**place)


def _write_digits(values: Tensor, digits: Tensor) -> None:
    """In base 256, from -128 to 127 and the lowest first."""
    rest = values if digits.is_floating_point() else values.int()
    for place, digit in enumerate(digits):
        digit.copy_(rest.add_(128).bitwise_right_shift_(8) if place else rest)


@cache
def has_byte_kernel(shape: tuple[int, int]) -> bool:
    """With AVX-512 VNNI, six products of bytes take less time than one in float64, and give the same.

    torch's kernel is slow without it, saturates if oneDNN is held to older instructions, and gives arbitrary
    values for some shapes. So it is first tried on each shape, by Freivalds's check, with extreme bytes.
    """
    offered = torch.cpu.get_capabilities().get("avx512_vnni") and torch.backends.mkldnn.enabled
    if not offered or max(shape) > _MAX_TRIED_WIDTH:
        return False
    rng, extremes = np.random.default_rng(0), np.array([-128, -127, 126, 127], np.int8)
    left, right = (torch.tensor(rng.choice(extremes, (_ROWS_PER_PRODUCT, width))) for width in shape)
    weights = torch.from_numpy(rng.integers(1, 8, shape[1])).double()
    for rows in range(_ROW_STEP, _ROWS_PER_PRODUCT + 1, _ROW_STEP):
        expected = left[:rows].double().T @ (right[:rows].double() @ weights)
        if not torch.equal(torch._int_mm(left[:rows].T, right[:rows]).double() @ weights, expected):
            return False
    return True
