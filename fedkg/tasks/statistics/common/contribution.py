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

ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Bounding:
    """A query's sizes, worked out once for all units."""

    query: Query
    width: int
    bound: float
    edges: Floats

    @classmethod
    def of(cls, query: Query) -> Self:
        return cls(query=query, width=query.width, bound=query.bound, edges=np.array(query.edges, np.float64))

    def contribution(self, group: Codes, value: Floats) -> tuple[Codes, Floats, bool]:
        """One unit's cells, its total in each, and whether it was scaled down.

        Rows in no group add zeros instead of being skipped, so that the work does not show who has any.
        """
        cell, amount = self._by_row(group.clip(0).astype(np.int64), np.nan_to_num(value))
        cells, position = np.unique(cell, return_inverse=True)
        totals = np.bincount(position, (amount * (group >= 0)).ravel()).astype(np.float64)
        if self.query.measure == "users":
            totals = totals.clip(max=1)
        measured = np.unique_counts(group[group >= 0]).counts if self.query.is_ratio else totals
        norm = float(np.sqrt(np.square(measured).sum()))
        # A unit that is exactly at the bound may be over it by a rounding error.
        if norm <= self.bound * (1 + ROUNDING):
            return cells, totals, False
        return cells, totals * (self.bound / norm), True

    def _by_row(self, group: Codes, value: Floats) -> tuple[Codes, Floats]:
        if not len(self.edges):
            return group, np.ones(len(group))
        low, high = self.edges[[0, -1]]
        if self.query.measure == "sum":
            return group, value.clip(low, high)
        if self.query.measure == "mean":
            # Shared between the range's ends. The two add up to the row, so no count has to be released.
            upper = (value.clip(low, high) - low) / (high - low)
            return np.concatenate([2 * group, 2 * group + 1]), np.array([1 - upper, upper])
        return group * self.width + bin_of(value, self.edges), np.ones(len(group))
