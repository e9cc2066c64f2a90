"""What one unit adds to a query's totals, and how that is bounded.

A unit's totals are scaled down to an L2 norm of `Query.bound`. Nothing is drawn at random, so the bounded
true value is one fixed number. For means and quantiles the norm is that of the unit's rows per group, which
is never smaller, so that a row's weight does not depend on its value.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedkg.tasks.statistics.common.groups import Codes, bin_of
from fedkg.tasks.statistics.config import Query

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Bounding:
    """A query's sizes, worked out once for all units."""

    query: Query
    groups: int
    width: int
    bound: float
    edges: Floats

    @classmethod
    def of(cls, query: Query) -> Self:
        return cls(
            query=query,
            groups=query.groups,
            width=query.width,
            bound=query.bound,
            edges=np.array(query.edges, np.float64),
        )

    def contributions(
        self, unit: Codes, group: Codes, value: Floats, units: int
    ) -> tuple[Codes, Floats, Flags]:
        """Each unit's cells in turn, its total in each, and for each unit whether it was scaled down.

        Rows in no group add zeros instead of being skipped, so that the work does not show who has any.
        """
        counted, group, size = group >= 0, np.maximum(group, 0, dtype=np.int64), self.groups * self.width
        cell, amount = self._by_row(group, np.where(np.isnan(value), 0, value))
        pairs, totals = _summed(unit * size + cell, amount * counted)
        owner, cells = np.divmod(pairs, size)
        if self.query.measure == "users":
            totals = np.minimum(totals, 1)
        measured_owner, measured = owner, totals
        if self.query.is_ratio:
            pairs, measured = _summed(unit * self.groups + group, counted)
            measured_owner = pairs // self.groups
        norms = np.sqrt(np.bincount(measured_owner, np.square(measured), units))
        # A unit that is exactly at the bound may be over it by a rounding error.
        scaled = norms > self.bound * (1 + ROUNDING)
        return cells, totals * (self.bound / np.where(scaled, norms, self.bound))[owner], scaled

    def _by_row(self, group: Codes, value: Floats) -> tuple[Codes, Floats]:
        if not len(self.edges):
            return group, np.ones(len(group))
        low, high = self.edges[[0, -1]]
        if self.query.measure == "sum":
            return group, value.clip(low, high)
        if self.query.measure == "mean":
            # Shared between the range's ends. The two add up to the row, so no count has to be released.
            upper = (value.clip(low, high) - low) / (high - low)
            return np.array([2 * group, 2 * group + 1]), np.array([1 - upper, upper])
        return group * self.width + bin_of(value, self.edges), np.ones(len(group))


def _summed(keys: Codes, amounts: Floats | Flags) -> tuple[Codes, Floats]:
    """Each key once, with its amounts added up in their order."""
    distinct, position = np.unique(keys.ravel(), return_inverse=True)
    return distinct, np.bincount(position, amounts.ravel()).astype(np.float64)
