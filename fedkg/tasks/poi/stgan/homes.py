"""Where histories start and how long they are: two histograms over users."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedkg.task.pooling import Estimate
from fedkg.task.stage import State
from fedkg.task.units import Unit
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.state_keys import POPULARITY
from fedkg.tasks.poi.stgan.generator import bin_of, draw_within
from fedkg.tasks.poi.stgan.spatial_index import CELLS, SpatialIndex, spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import MAX_LENGTH

CELL_SHARES = "homes.cells"
LENGTH_SHARES = "homes.lengths"
LENGTH_EDGES = np.array([1, 2, 4, 8, 12, 20, 32, 52, 84, 140, MAX_LENGTH + 1])
SIZE = CELLS + len(LENGTH_EDGES) - 1
VALUES = np.array([0.8, 0.599], np.float32)
"""What a user adds to their cell and to their length's bin: a vector just inside the clip."""


def start() -> dict[str, Tensor]:
    lengths = torch.from_numpy(LENGTH_EDGES[:-1] >= 8).float()
    return {CELL_SHARES: torch.full([CELLS], 1 / CELLS), LENGTH_SHARES: lengths / lengths.sum()}


def popularity_in(state: State, places: int) -> Array:
    """A positive weight for every place. Noise may have made a released count zero or negative."""
    counts = np.maximum(state[POPULARITY].double().numpy(), 0) if POPULARITY in state else np.zeros(places)
    return counts + (counts.mean() / 10 or 1)


def mean_length(state: State) -> float:
    middles = np.sqrt(LENGTH_EDGES[:-1] * LENGTH_EDGES[1:])
    return float(np.average(middles, weights=state[LENGTH_SHARES].double().numpy() + 1e-15))


def entries(unit: Unit, index: SpatialIndex) -> Array | None:
    """The two histogram entries to which a user adds. Home is their median cell along the curve."""
    place = unit.rows["place"]
    cells = np.sort(index.cell[place[place >= 0]])
    if not len(cells):
        return None
    return np.array([cells[len(cells) // 2], CELLS + bin_of(LENGTH_EDGES, np.array(len(place)))])


def estimate(total: Array, deviation: float, state: State, index: SpatialIndex) -> dict[str, Tensor]:
    """Shares from noised counts. Cells are shrunk towards their places' popularity (James-Stein)."""
    cells, lengths = total[:CELLS] / VALUES[0], total[CELLS:] / VALUES[1]
    users = max(float(lengths.sum()), 1.0)
    expected = np.bincount(index.cell, popularity_in(state, len(index.cell)), CELLS)
    expected *= users / expected.sum()
    # From regions down to cells: a region's count stands out of the noise sooner than its cells' do.
    for run in (16, 4, 1):
        residual, noise = (cells - expected).reshape(-1, run).mean(1), (deviation / VALUES[0]) ** 2 / run
        weight = 1 - noise / max(float(np.square(residual).mean()), noise, 1e-9)
        expected += weight * np.repeat(residual, run)
    shares = {CELL_SHARES: expected, LENGTH_SHARES: lengths - deviation / VALUES[1]}
    return {
        name: torch.from_numpy(counts.clip(0) / counts.clip(0).sum()).float()
        for name, counts in shares.items()
        if counts.max() > 0
    }


def carried_over(histograms: Estimate, earlier: Catalog, catalog: Catalog) -> Estimate:
    """Cells follow the catalogue, so each one's count is spread over its remaining places and summed anew."""
    source = earlier.find(catalog.ids)
    moves = np.zeros((SIZE, SIZE))
    kept = source >= 0
    np.add.at(moves, (spatial_index_of(catalog).cell[kept], spatial_index_of(earlier).cell[source[kept]]), 1)
    moves[CELLS:, CELLS:] = np.eye(SIZE - CELLS)
    weights = torch.from_numpy(moves)
    total = weights / weights.sum(0).clamp(min=1) @ histograms.total
    # The mean precision, since spreading a count averages its noise but blurs it as much.
    return replace(
        histograms, total=total, precision=weights @ histograms.precision / weights.sum(1).clamp(min=1)
    )


def draw(
    state: State, index: SpatialIndex, popularity: Array, users: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Each synthetic user's first place, and their history's length, longest first."""
    within = popularity / np.bincount(index.cell, popularity)[index.cell]
    places = _choose(state[CELL_SHARES].numpy()[index.cell] * within, users, rng)
    lengths = draw_within(LENGTH_EDGES, _choose(state[LENGTH_SHARES].numpy(), users, rng), rng)
    return places, np.sort(lengths.astype(np.int64))[::-1]


def _choose(weights: Array, count: int, rng: np.random.Generator) -> Array:
    # In a catalogue with fewer places than cells, noise can leave all the weight on empty cells.
    positive = weights.astype(np.float64).clip(1e-15)
    return rng.choice(len(positive), count, p=positive / positive.sum())
