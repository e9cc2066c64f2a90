import numpy as np
import pytest

from fedkg.task.context import Context
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.data.tables import units

HOUR = 3600


def make_catalog(size, *, degrees=0.1, categories=5, seed=0):
    rng = np.random.default_rng(seed)
    return Catalog(
        np.array([f"p{i}" for i in range(size)], object),
        rng.uniform(-degrees, degrees, size) / 2 + 20,
        rng.uniform(-degrees, degrees, size),
        rng.integers(-1, categories, size).astype(np.int32),
        tuple(f"kind {i}" for i in range(categories)),
    )


def make_regulars(catalog, users, *, west=None, seed=0, length=24):
    """Users who keep to four neighbouring places and check in about hourly, unlike the generator's prior."""
    rng = np.random.default_rng(seed)
    homes = np.flatnonzero(np.ones(len(catalog)) if west is None else (catalog.longitude < 0) == west)
    rows = []
    for user, home in enumerate(rng.choice(homes, users)):
        away = np.hypot(
            catalog.latitude - catalog.latitude[home], catalog.longitude - catalog.longitude[home]
        )
        places = np.argsort(away)[:4][np.arange(length) % 4]
        times = 1_600_000_000 + np.cumsum(rng.uniform(0.7, 1.4, length) * HOUR)
        rows += [(f"u{seed}-{user}", place, time) for place, time in zip(places, times, strict=True)]
    user, place, time = map(np.array, zip(*rows, strict=True))
    return CheckIns.from_rows(
        user.tolist(), catalog.ids[place], time, catalog.latitude[place], catalog.longitude[place]
    )


@pytest.fixture(scope="session")
def catalog_of():
    return make_catalog


@pytest.fixture(scope="session")
def regulars_of():
    return make_regulars


@pytest.fixture(scope="session")
def town():
    return make_catalog(400)


@pytest.fixture(scope="session")
def regulars(town):
    return make_regulars(town, 150, west=True)


@pytest.fixture(scope="session")
def units_of(town):
    return lambda table: list(units(table, Context(settings=None, public=town, seed=0)))
