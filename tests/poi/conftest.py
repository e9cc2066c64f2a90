import numpy as np
import pandas as pd
import pytest

from fedkg import simulate
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.data.tables import pack_public

HOUR = 3600
MONDAY = 1_704_067_200
PLACES = 150
KINDS = ("cafe", "office", "bar")
LANDMARKS = (0, 1, 2)


def make_catalog():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "poi_id": [f"{place:03}" for place in range(PLACES)],
            "latitude": 48 + rng.uniform(0, 0.08, PLACES),
            "longitude": 2 + rng.uniform(0, 0.12, PLACES),
            "category": [KINDS[place % 3] for place in range(PLACES)],
        }
    )


def make_commuters(catalog, name, users, days=6, landmarks=LANDMARKS):
    """Each has a cafe for 8:00, an office for 13:00 and a bar for 20:00, and sometimes tries a landmark."""
    rng = np.random.default_rng([users, *name.encode()])
    rows = []
    for user in range(users):
        favourites = 3 * rng.integers(1, PLACES // 3, 3) + np.arange(3)
        for day in range(days):
            for favourite, hour in zip(favourites, (8, 13, 20), strict=True):
                place = rng.choice(landmarks) if landmarks and rng.random() < 0.12 else favourite
                if rng.random() < 0.8:
                    rows.append((f"{name}-{user}", place, MONDAY + (24 * day + hour + rng.random()) * HOUR))
    user_id, place, time = zip(*rows, strict=True)
    stamps = np.datetime_as_string(np.array(time).astype("datetime64[s]"), timezone="UTC")
    return catalog.iloc[list(place)].reset_index(drop=True).assign(user_id=user_id, timestamp=stamps)


@pytest.fixture(scope="session")
def catalog_frame():
    return make_catalog()


@pytest.fixture(scope="session")
def catalog(catalog_frame):
    return Catalog.unpack(pack_public(catalog_frame))


@pytest.fixture(scope="session")
def commuters(catalog_frame):
    return lambda *arguments, **named: make_commuters(catalog_frame, *arguments, **named)


@pytest.fixture(scope="session")
def frames(commuters):
    return {name: commuters(name, users) for name, users in (("east", 40), ("west", 200), ("north", 60))}


@pytest.fixture(scope="session")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("poi")


@pytest.fixture(scope="session")
def run(frames, catalog_frame, out):
    return simulate("poi", frames, out, public=catalog_frame, epsilon=8, settings={"rounds": 2})


@pytest.fixture(scope="session")
def model(run):
    return run.models["east"]


@pytest.fixture(scope="session")
def ask():
    def ask(model, history, user_id, timestamp, k=10):
        requests = pd.DataFrame({"user_id": [user_id], "timestamp": [timestamp]})
        return model.recommend(history, requests, k).places[0]

    return ask
