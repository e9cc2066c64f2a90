"""Four synthetic towns, each with a silo that knows it well. Residents have habits, and take trips."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.tables.folder import write_folder
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.data.check_ins import CheckIns

PLACES = 3_000
# Users, and the town's centre in kilometres north and east.
TOWNS = {
    "old-town": (480, (15.0, -30.0)),
    "harbour": (360, (-120.0, 90.0)),
    "university": (240, (135.0, 105.0)),
    "hillside": (120, (60.0, -195.0)),
}
# The busiest hour, how many hours the rush lasts, and how much busier weekends are than weekdays.
CATEGORIES = {
    "Station": (7.5, 1.2, 0.3),
    "Cafe": (8.5, 1.8, 1.0),
    "Office": (10.0, 1.5, 0.05),
    "Canteen": (12.5, 1.0, 0.4),
    "Museum": (14.0, 2.0, 4.0),
    "Park": (15.0, 2.5, 3.0),
    "Market": (17.0, 2.0, 1.5),
    "Gym": (18.0, 1.5, 0.6),
    "Restaurant": (19.5, 1.3, 1.5),
    "Bar": (22.0, 1.3, 2.0),
}
CENTRE = (45.0, 15.0)
KM_PER_DEGREE = (111.2, 78.6)
UTC_OFFSET = 3600
FIRST_MONDAY = int(np.datetime64("2025-01-06", "D").astype(int))
DAYS = 84
LOYALTY = 0.65
"""How often a user goes to their own favourite of a category, when at home."""
TRIP_DAYS = 6
"""Each user spends at most this many of their days out in one other town."""
REACH_KM = 4.0
"""A place's appeal fades over this distance."""
_MIDDLES = np.array([middle for _, middle in TOWNS.values()])


@dataclass(frozen=True)
class _Map:
    position: NDArray[np.float64]
    category: NDArray[np.int32]
    appeal: NDArray[np.float64]

    def choose(self, rng: np.random.Generator, kind: int, origin: NDArray[np.float64]) -> int:
        """A place of one category, the likelier the nearer and the more appealing."""
        places = slice(kind, None, len(CATEGORIES))
        distance = np.hypot(*(self.position[places] - origin).T)
        return kind + len(CATEGORIES) * _draw(rng, self.appeal[places] * np.exp(-distance / REACH_KM))


def _build_map(rng: np.random.Generator) -> _Map:
    position = _MIDDLES[rng.integers(len(_MIDDLES), size=PLACES)] + rng.normal(0, 1.3, (PLACES, 2))
    return _Map(
        position, (np.arange(PLACES) % len(CATEGORIES)).astype(np.int32), rng.lognormal(0, 1.3, PLACES)
    )


def _draw(rng: np.random.Generator, weights: NDArray[np.float64]) -> int:
    totals = weights.cumsum()
    return int(totals.searchsorted(rng.random() * totals[-1]))


def _simulate_user(rng: np.random.Generator, region: _Map, town: int) -> list[tuple[int, int]]:
    """One user's (local time, place): outings of a few stops, each a favourite or somewhere near the last."""
    peak, spread, weekend = np.array(list(CATEGORIES.values())).T
    elsewhere = (town + int(rng.integers(1, len(TOWNS)))) % len(TOWNS)
    home, hotel = rng.normal(_MIDDLES[[town, elsewhere]], 1.0)
    preference = rng.dirichlet(np.full(len(CATEGORIES), 1.5))
    favourite = [region.choose(rng, kind, home) for kind in range(len(CATEGORIES))]
    days = np.sort(rng.permutation(DAYS)[: rng.integers(9, 20)])
    trip = rng.integers(1, len(days)) + np.arange(rng.integers(TRIP_DAYS + 1))
    visits: list[tuple[int, int]] = []
    for number, day in enumerate(days):
        weights = preference * (weekend if day % 7 >= 5 else 1)
        kinds = sorted({_draw(rng, weights) for _ in range(rng.integers(1, 5))})
        hours = rng.normal(peak[kinds], spread[kinds] / 2)
        here = hotel if (away := number in trip) else home
        for hour, kind in sorted(zip(hours, kinds, strict=True)):
            loyal = not away and rng.random() < LOYALTY
            place = favourite[kind] if loyal else region.choose(rng, kind, here)
            visits.append((int((FIRST_MONDAY + day) * 86400 + hour * 3600), place))
            here = region.position[place]
    return visits


def write_demo_data(folder: Path) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    region = _build_map(rng)
    latitude, longitude = np.round(CENTRE + region.position / KM_PER_DEGREE, 6).T
    labels = np.array(list(CATEGORIES), object)[region.category]
    ids = np.array([f"{label.lower()}-{index:04}" for index, label in enumerate(labels)], object)
    silos = {}
    for town, (name, (users, _)) in enumerate(TOWNS.items()):
        histories = [_simulate_user(rng, region, town) for _ in range(users)]
        user = [f"{name}-{index:03}" for index, history in enumerate(histories) for _ in history]
        local_time, place = np.concatenate(histories).T
        silos[name] = CheckIns.from_rows(
            user,
            ids[place],
            local_time - UTC_OFFSET,
            latitude[place],
            longitude[place],
            UTC_OFFSET,
            labels[place],
        ).columns()
    catalog = Catalog(ids, latitude, longitude, region.category, tuple(CATEGORIES))
    write_folder(folder, silos.items(), {"catalog.csv": catalog.columns()})
    return {}
