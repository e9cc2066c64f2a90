"""k-d trees in which no arrangement of places makes a look-up slow.

The coordinator writes the catalogue. In an ordinary tree, a pile or a ring of places at one user's address
makes each of that user's look-ups scan them all, and the silo's delay shows that the user is there.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from scipy.spatial import KDTree

# Large odd numbers, which hash a cell's coordinates.
_MULTIPLIERS = np.array([0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB])


def thinned(points: NDArray[np.float64], width: float, most: int) -> NDArray[np.intp]:
    """The indices, in order, of the first `most` of the points in each cube of this width."""
    cell = np.floor(points / width).astype(np.int64) @ _MULTIPLIERS
    order = np.argsort(cell, kind="stable")
    keep = np.ones(len(points), bool)
    keep[order[most:]] = cell[order[most:]] != cell[order[:-most]]
    return np.flatnonzero(keep)


def sliding_midpoint_tree(points: NDArray[np.float64]) -> "KDTree":
    """A k-d tree that splits each cell at its midpoint, and does not shrink cells to fit their points.

    Among `thinned` points, a search within a small radius, or with `eps`, then visits few cells.
    """
    from scipy.spatial import KDTree  # slow to import

    return KDTree(points, balanced_tree=False, compact_nodes=False)
