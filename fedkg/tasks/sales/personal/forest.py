"""Evaluates LightGBM's trees in NumPy, since loading LightGBM would double the time of a short forecast.

The method is QuickScorer (Lucchese et al., SIGIR 2015). A tree's leaves are bits, from left to right. Each
split that a row fails clears the leaves on its left, and the row's leaf is the first that remains.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedkg.tasks.sales.common.calendar import Array

MAX_LEAVES = 32
_ALL = np.uint32(2**MAX_LEAVES - 1)
_ROWS_AT_ONCE = 1024  # Their bits stay in the processor's cache.


@dataclass(frozen=True)
class Forest:
    """All but `leaves` have one entry for each split."""

    tree: Array
    feature: Array
    threshold: Array
    """A row passes, and goes left, if its value is at most this."""
    nan_passes: Array
    left_leaves: Array
    """As bits."""
    leaves: Array
    """[trees, MAX_LEAVES]"""

    @classmethod
    def of(cls, dump: Mapping[str, Any]) -> Self:
        """From `Booster.dump_model`, for a model with no categorical features."""
        splits, leaves = [], np.zeros((len(dump["tree_info"]), MAX_LEAVES))

        def visit(node: Mapping[str, Any], tree: int, first: int) -> int:
            """Numbers the node's leaves from `first`, and returns the next number."""
            if "leaf_value" in node:
                leaves[tree, first] = node["leaf_value"]
                return first + 1
            middle, threshold = visit(node["left_child"], tree, first), node["threshold"]
            # A feature that had no NaN in training takes it for zero.
            nan_passes = node["default_left"] if node["missing_type"] == "NaN" else threshold >= 0
            splits.append((tree, node["split_feature"], threshold, nan_passes, 2**middle - 2**first))
            return visit(node["right_child"], tree, middle)

        for tree, info in enumerate(dump["tree_info"]):
            visit(info["tree_structure"], tree, 0)
        columns = np.array(splits, float).reshape(-1, 5).T
        types = np.int32, np.int32, np.float64, np.bool_, np.uint32
        typed: list[Array] = [column.astype(kind) for column, kind in zip(columns, types, strict=True)]
        return cls(typed[0], typed[1], typed[2], typed[3], typed[4], leaves)

    @cached_property
    def _tables(self) -> list[tuple[int, Array, Array]]:
        """By feature: its sorted thresholds, and the leaves that remain past each, then for NaN."""
        tables = []
        for feature in np.unique(self.feature).tolist():
            own = np.flatnonzero(self.feature == feature)
            thresholds, rank = np.unique(self.threshold[own], return_inverse=True)
            remaining = np.full((len(thresholds) + 2, len(self.leaves)), _ALL)
            np.bitwise_and.at(remaining, (rank + 1, self.tree[own]), ~self.left_leaves[own])
            remaining[:-1] = np.bitwise_and.accumulate(remaining[:-1])
            failed = own[~self.nan_passes[own]]
            np.bitwise_and.at(remaining[-1], self.tree[failed], ~self.left_leaves[failed])
            # NaN sorts after infinity, and so finds the last row.
            tables.append((feature, np.append(thresholds, np.inf), remaining))
        return tables

    def predict(self, inputs: Array) -> Array:
        """The sum of the trees, for `inputs` [rows, features]."""
        sums, offsets = np.empty(len(inputs)), MAX_LEAVES * np.arange(len(self.leaves))
        for start in range(0, len(inputs), _ROWS_AT_ONCE):
            rows = inputs[start : start + _ROWS_AT_ONCE]
            bits = np.full((len(rows), len(self.leaves)), _ALL)
            for feature, thresholds, remaining in self._tables:
                bits &= remaining.take(thresholds.searchsorted(rows[:, feature]), axis=0)
            first = np.bitwise_count(~bits & (bits - 1))
            sums[start : start + len(rows)] = self.leaves.take(first + offsets).sum(axis=1)
        return sums
