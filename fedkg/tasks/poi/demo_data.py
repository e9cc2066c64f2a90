"""A synthetic city: four districts whose residents have habits, daily rhythms and shared landmarks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.tables.folder import write_folder
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.data.check_ins import CheckIns

PLACES = 800
LANDMARKS = 30
# Users, and the district's centre in kilometres north and east of the city's.
DISTRICTS = {
    "old-town": (480, (0.5, -1.0)),
    "harbour": (360, (-4.0, 3.0)),
    "university": (240, (4.5, 3.5)),
    "hillside": (120, (2.0, -6.5)),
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
"""How often a user goes to their own favourite of a category."""


@dataclass(frozen=True)
class _City:
    position: NDArray[np.float64]
    category: NDArray[np.int32]
    appeal: NDArray[np.float64]
    reach: NDArray[np.float64]
    """Kilometres over which a place's appeal fades."""

    def choose(self, rng: np.random.Generator, kind: int, origin: NDArray[np.float64]) -> int:
        """A place of one category, the likelier the nearer and the more appealing."""
        places = slice(kind, None, len(CATEGORIES))
        distance = np.hypot(*(self.position[places] - origin).T)
        return kind + len(CATEGORIES) * _draw(
            rng, self.appeal[places] * np.exp(-distance / self.reach[places])
        )


def _build_city(rng: np.random.Generator) -> _City:
    middles = np.array([middle for _, middle in DISTRICTS.values()])
    position = middles[rng.integers(len(middles), size=PLACES)] + rng.normal(0, 1.3, (PLACES, 2))
    landmark = np.arange(PLACES) < LANDMARKS
    return _City(
        position=position,
        category=(np.arange(PLACES) % len(CATEGORIES)).astype(np.int32),
        appeal=rng.lognormal(0, 1, PLACES) * np.where(landmark, 2.5, 1),
        reach=np.where(landmark, 6.0, 0.7),
    )


def _draw(rng: np.random.Generator, weights: NDArray[np.float64]) -> int:
    totals = weights.cumsum()
    return int(totals.searchsorted(rng.random() * totals[-1]))


def _simulate_user(rng: np.random.Generator, city: _City, home: NDArray[np.float64]) -> list[tuple[int, int]]:
    """One user's (local time, place): outings of a few stops, each a favourite or somewhere near the last."""
    peak, spread, weekend = np.array(list(CATEGORIES.values())).T
    preference = rng.dirichlet(np.full(len(CATEGORIES), 1.5))
    favourite = [city.choose(rng, kind, home) for kind in range(len(CATEGORIES))]
    wanted = rng.integers(20, 51)
    visits: list[tuple[int, int]] = []
    for day in rng.permutation(DAYS):
        weights = preference * (weekend if day % 7 >= 5 else 1)
        kinds = sorted({_draw(rng, weights) for _ in range(rng.integers(1, 5))})
        hours = rng.normal(peak[kinds], spread[kinds] / 2)
        here = home
        for hour, kind in sorted(zip(hours, kinds, strict=True)):
            loyal = rng.random() < LOYALTY
            place = favourite[kind] if loyal else city.choose(rng, kind, here)
            visits.append((int((FIRST_MONDAY + day) * 86400 + hour * 3600), place))
            here = city.position[place]
        if len(visits) >= wanted:
            break
    return visits[:wanted]


def write_demo_data(folder: Path) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    city = _build_city(rng)
    latitude, longitude = np.round(CENTRE + city.position / KM_PER_DEGREE, 6).T
    labels = np.array(list(CATEGORIES), object)[city.category]
    ids = np.array([f"{label.lower()}-{index:03}" for index, label in enumerate(labels)], object)
    silos = {}
    for name, (users, middle) in DISTRICTS.items():
        histories = [_simulate_user(rng, city, rng.normal(middle, 1.0)) for _ in range(users)]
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
    catalog = Catalog(ids, latitude, longitude, city.category, tuple(CATEGORIES))
    write_folder(folder, silos.items(), {"catalog.csv": catalog.columns()})
    return {}
