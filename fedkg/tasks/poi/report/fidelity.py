"""The fidelity of synthetic check-ins, by five distributions that are common in mobility research."""

from collections.abc import Mapping

import numpy as np
from scipy.spatial.distance import jensenshannon

from fedkg.task.units import Unit
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.stgan import flows
from fedkg.tasks.poi.stgan.spatial_index import spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import Trajectories

_KILOMETRES = np.geomspace(0.01, 10_000, 25)
EDGES: Mapping[str, Array] = {
    "distance": _KILOMETRES,
    "time gap": np.geomspace(0.01, 10_000, 25),
    "radius of gyration": _KILOMETRES,
    "revisit rate": np.linspace(0, 1, 11),
}
"""Kilometres, hours, kilometres, and the share of a user's moves."""


def distributions(units: list[Unit], catalog: Catalog) -> dict[str, Array]:
    """A histogram for each of `EDGES`, and `popularity`: the check-ins at each of the catalogue's places."""
    paths = Trajectories.of_units(units, catalog)
    moves = paths.moves()
    user = np.cumsum(paths.position == 0) - 1
    length = np.bincount(user)
    centre = np.stack([np.bincount(user, axis) / length for axis in paths.point])
    spread = np.bincount(user, np.square(paths.point - centre[:, user]).sum(0)) / length
    moving = length > 1
    values = {
        "distance": paths.distances(moves) / 1000,
        "time gap": paths.gaps(moves) / 3600,
        "radius of gyration": np.sqrt(spread[moving]) / 1000,
        "revisit rate": np.bincount(user, paths.visits > 0)[moving] / (length[moving] - 1),
    }
    histograms = {name: np.histogram(values[name].clip(e[0], e[-1]), e)[0] for name, e in EDGES.items()}
    place = np.concatenate([unit.rows["place"] for unit in units])
    return histograms | {"popularity": np.bincount(place[place >= 0], minlength=len(catalog))}


def structure(units: list[Unit], catalog: Catalog) -> dict[str, Array]:
    """Moves between different regions, and check-ins by hour and weekday, at the catalogue's places."""
    index = spatial_index_of(catalog)
    place, time = (np.concatenate([unit.rows[name] for unit in units]) for name in ("place", "time"))
    user = np.repeat(np.arange(len(units)), [len(unit.rows["time"]) for unit in units])
    user, time, place = (column[place >= 0] for column in (user, time, place))
    region, hour = flows.region_of(index, place), flows.hour_of_week(time, index.longitude[place])
    moves = (region[:-1] * flows.REGIONS + region[1:])[(np.diff(user) == 0) & (np.diff(region) != 0)]
    return {
        "flows": np.bincount(moves, minlength=flows.REGIONS**2),
        "hours of the week": np.bincount(hour, minlength=flows.WEEK),
    }


def jensen_shannon(one: Array, other: Array) -> float:
    """The divergence between two histograms in bits: 0 if they are in proportion, 1 if disjoint or empty."""
    return float(jensenshannon(one, other, base=2) ** 2) if one.any() and other.any() else 1.0


def divergences(real: Mapping[str, Array], synthetic: Mapping[str, Array]) -> dict[str, float]:
    return {name: jensen_shannon(real[name], synthetic[name]) for name in real}
