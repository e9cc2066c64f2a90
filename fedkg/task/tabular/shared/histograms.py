"""The first stage: a histogram of each shared column and of the target, from which bins and scales follow.

A number is counted in a two-level tree over its declared range. Half of the leaves' edges are evenly spaced
and half logarithmically, so that a heavy tail, or a range far wider than the data, still has fine cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch

from fedkg.task.context import Context
from fedkg.task.stage import COORDINATOR_ONLY, Inputs, Stage, State, Statistic, Step, Total
from fedkg.task.tabular.columns import Declaration
from fedkg.task.tabular.common.objectives import Array
from fedkg.task.tabular.common.scales import (
    CLASS_COUNTS,
    COUNT_NOISE,
    COUNTS,
    EDGES,
    MAX_BINS,
    MOMENTS,
    NO_EDGE,
    STATE_BOUNDS,
    TARGET_MOMENTS,
)
from fedkg.task.units import Rows, Unit

_RUNNING_SUM = f"{COORDINATOR_ONLY}histogram.sum"
_CONTINUED = f"{COORDINATOR_ONLY}histogram.continued"
_BRANCHES, _LEAVES_PER_BRANCH = 64, 32
_LEAVES = _BRANCHES * _LEAVES_PER_BRANCH
# A number's cells: the blank, the branches, then the leaves.
_CELLS = 1 + _BRANCHES + _LEAVES
# In standard deviations of the noise. A branch with fewer rows counts as empty.
_THRESHOLD = 2.0


def _grid(low: float, high: float) -> Array:
    """[_LEAVES + 1] edges, from `low` to `high`."""
    unit = max(abs(low), abs(high)) ** 0.25 * 1e-3
    first, last = np.arcsinh([low / unit, high / unit])
    logarithmic = unit * np.sinh(np.linspace(first, last, _LEAVES // 2 + 2)[1:-1])
    return np.sort(np.r_[np.linspace(low, high, _LEAVES // 2 + 1), logarithmic.clip(low, high)])


@dataclass(frozen=True)
class _Cells:
    """Where each column's counts lie in the released vector."""

    grids: Array
    """[numbers, _LEAVES + 1]. A regression target is the last number."""
    starts: Array
    """Of each text column, then of the classes, then the vector's end."""
    regression: bool

    @classmethod
    def of(cls, declaration: Declaration) -> "_Cells":
        regression = declaration.objective == "regression"
        ranges = [(each.low, each.high) for each in declaration.numbers] + [
            declaration.target_range
        ] * regression
        grids = np.array([_grid(*each) for each in ranges]).reshape(-1, _LEAVES + 1)
        classes = 1 if regression else max(declaration.outputs, 2)
        sizes = [len(grids) * _CELLS, *(column.categories for column in declaration.texts), classes]
        return cls(grids, np.cumsum(sizes), regression)

    @property
    def row_value(self) -> float:
        """What a row adds to each of its cells, for a norm of at most 1."""
        return float((2 * len(self.grids) + len(self.starts) - 1) ** -0.5)

    def index(self, rows: Rows) -> Array:
        """The cells that these rows fall into, with repeats."""
        numbers, target = rows["numbers"].T, rows["target"]
        if self.regression:
            numbers, target = np.vstack([numbers, target]), np.zeros(len(target))
        leaves = np.array(
            [grid[1:-1].searchsorted(each, "right") for grid, each in zip(self.grids, numbers, strict=True)],
            int,
        ).reshape(numbers.shape)
        first, known = _CELLS * np.arange(len(numbers))[:, None], numbers == numbers
        return np.concatenate(
            [
                first + known * (1 + leaves // _LEAVES_PER_BRANCH),
                (first + 1 + _BRANCHES + leaves)[known],
                self.starts[:-2] + rows["categories"],
                self.starts[-2] + target.astype(int),
            ],
            axis=None,
        )


@dataclass(frozen=True, kw_only=True)
class Histograms(Stage[_Cells]):
    declaration: Declaration

    def prepare(self, context: Context, state: State) -> _Cells:
        return _Cells.of(self.declaration)

    @staticmethod
    def encode(cells: _Cells, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        if not len(index := cells.index(unit.rows)):
            return None
        return {"index": index, "value": np.full(len(index), cells.row_value)}

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(int(_Cells.of(self.declaration).starts[-1]))

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        """Average the stage's releases. If all were lost, the bins stay as they were."""
        cells = _Cells.of(self.declaration)
        sums = state.get(_RUNNING_SUM, torch.zeros(cells.starts[-1] + 2, dtype=torch.float64))
        if total is not None:
            sums = sums + torch.cat([total.vector, torch.tensor([total.deviation**2, 1])])
        variance, releases = sums[-2:].tolist()
        if not step.ends_stage or not releases:
            return {**state, _RUNNING_SUM: sums}
        divisor = releases * cells.row_value
        rest = {name: tensor for name, tensor in state.items() if name != _RUNNING_SUM}
        counts, noise = sums[:-2].numpy() / divisor, variance**0.5 / divisor
        if _CONTINUED not in state:
            return rest | _summarise(cells, counts, noise)
        new = _summarise(cells, counts, noise, state[EDGES].numpy())
        return rest | {name: new[name] for name in (COUNTS, CLASS_COUNTS, COUNT_NOISE)}


def first_scales(declaration: Declaration) -> dict[str, torch.Tensor]:
    """The state before any release, as if the rows were spread evenly over the cells."""
    cells = _Cells.of(declaration)
    return _summarise(cells, np.zeros(cells.starts[-1]), 0.0)


def continued_scales(earlier: State) -> dict[str, torch.Tensor]:
    """The earlier job's weights fit only its own bins and scales, so the stage renews just the counts."""
    return {name: earlier[name] for name in STATE_BOUNDS} | {_CONTINUED: torch.tensor(1.0)}


def exact_scales(declaration: Declaration, rows: Rows) -> dict[str, torch.Tensor]:
    """What the stage would make of these rows with no clipping and no noise, for a baseline."""
    cells = _Cells.of(declaration)
    return _summarise(cells, np.bincount(cells.index(rows), minlength=cells.starts[-1]).astype(float), 0.0)


def _summarise(
    cells: _Cells, counts: Array, noise: float, kept_edges: Sequence[Array] | Array = ()
) -> dict[str, torch.Tensor]:
    trees, *texts, classes, _ = np.split(counts, cells.starts)
    rows = max(classes.sum(), 1.0)
    edges, moments, binned = [], [], []
    for grid, tree, kept in zip_longest(cells.grids, trees.reshape(-1, _CELLS), kept_edges):
        blanks = tree[0] * (tree[0] > _THRESHOLD * noise)
        branches, known = tree[1 : 1 + _BRANCHES], max(rows - blanks, 1)
        leaves = _denoised_leaves(tree, branches > _THRESHOLD * noise, known)
        if kept is None:
            firsts = _bin_starts(leaves, noise)
        else:
            firsts = np.r_[0, grid[:-1].searchsorted(kept[kept < NO_EDGE]).clip(max=_LEAVES - 1)]
        edges.append(np.r_[grid[firsts[1:]], np.full(MAX_BINS - len(firsts), NO_EDGE)])
        moments.append(_moments(grid, _denoised_leaves(tree, _bulk(branches, noise), known), noise))
        binned.append(np.r_[blanks, np.add.reduceat(leaves, firsts), np.zeros(MAX_BINS - len(firsts))])
    numbers = len(edges) - cells.regression
    arrays = {
        EDGES: np.reshape(edges[:numbers], (-1, MAX_BINS - 1)),
        MOMENTS: np.reshape(moments[:numbers], (-1, 2)).T,
        TARGET_MOMENTS: np.array(moments[-1] if cells.regression else (0.0, 1.0)),
        COUNTS: np.concatenate([np.zeros(0), *binned[:numbers], *(_project(each, rows) for each in texts)]),
        CLASS_COUNTS: _project(classes, rows),
        COUNT_NOISE: np.array([noise]),
    }
    return {name: torch.tensor(np.ascontiguousarray(array)) for name, array in arrays.items()}


def _project(counts: Array, total: float) -> Array:
    """The nearest counts that are not negative and add up to `total`: projection onto the simplex."""
    shifts = (np.cumsum(np.sort(counts)[::-1]) - total) / np.arange(1, len(counts) + 1)
    return np.asarray(np.maximum(counts - shifts.max(), 0))


def _denoised_leaves(tree: Array, filled: Array, rows: float) -> Array:
    """From the top down: the `filled` branches share out the rows, and each one's leaves share its own."""
    filled = filled | (not filled.any())
    branches = np.zeros(_BRANCHES)
    branches[filled] = _project(tree[1 : 1 + _BRANCHES][filled], rows)
    pairs = zip(tree[1 + _BRANCHES :].reshape(_BRANCHES, -1), branches, strict=True)
    return np.concatenate([_project(*pair) for pair in pairs])


def _bulk(branches: Array, noise: float) -> Array:
    """The run of branches that most exceeds the noise: the maximum subarray.

    One false branch far out in a wide range would otherwise decide the mean and the variance.
    """
    sums, place = np.r_[0, np.cumsum(branches - noise)], np.arange(_BRANCHES)
    end = (sums - np.minimum.accumulate(sums)).argmax()
    return np.asarray((place >= sums[: end + 1].argmin()) & (place < end))


def _moments(grid: Array, leaves: Array, noise: float) -> tuple[float, float]:
    """The mean and standard deviation, less as much of each tail as noise could have made up."""
    tail = min(2 * _THRESHOLD * noise, leaves.sum() / 10)
    leaves = np.diff(np.r_[0, leaves.cumsum()].clip(tail, leaves.sum() - tail))
    middles = (grid[1:] + grid[:-1]) / 2
    mean = np.average(middles, weights=leaves)
    return mean, np.average(np.square(middles - mean) + np.diff(grid) ** 2 / 12, weights=leaves) ** 0.5


def _bin_starts(leaves: Array, noise: float) -> Array:
    """Each bin's first leaf. Bins have about equal counts, but a frequent value has one to itself."""
    least = max(noise, 1.0)
    while len(starts := _greedy_bins(leaves, least)) > MAX_BINS:
        least *= 1.2
    return starts


def _greedy_bins(leaves: Array, least: float) -> Array:
    starts, held, last = [0], 0.0, 0
    for leaf in np.flatnonzero(leaves).tolist():
        if held >= least or (held and leaves[leaf] >= least):
            # Halfway across any empty leaves.
            starts.append((last + leaf + 1) // 2)
            held = 0.0
        held, last = held + leaves[leaf], leaf
    return np.array(starts)
