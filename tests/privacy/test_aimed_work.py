"""No catalogue or setting makes one unit's work or memory many times that of a unit like it."""

import time
import tracemalloc

import numpy as np
import pytest

from fedkg.engine.planning import plan_job
from fedkg.tables.options import ReadOptions
from fedkg.tables.write import write_csv
from fedkg.task.registry import get_task
from fedkg.tasks.poi.common.catalog import MATCH_RADIUS_METRES, Catalog, on_sphere
from fedkg.tasks.poi.common.places import NEAREST, Places, Retriever, position_km

pytestmark = pytest.mark.promises

PLACES = 100_000
NORTH, EAST = 0.5, 30.0
RNG = np.random.default_rng(0)
ANGLE, PART = 2 * np.pi * RNG.random(PLACES), RNG.random(PLACES)
VISITS = NORTH + 1e-6 * RNG.random(200), EAST + 1e-6 * RNG.random(200)


def around_the_user(degrees):
    return NORTH + degrees * np.sin(ANGLE), EAST + degrees * np.cos(ANGLE)


def catalog_at(latitude, longitude):
    return Catalog(np.arange(PLACES).astype(str), latitude, longitude, np.full(PLACES, -1, np.int32), ())


def least_cpu_time(work):
    times = []
    for _ in range(3):
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return min(times)


def look_up_time(catalog, visits):
    retriever = Retriever.of(Places.of(catalog), np.zeros(PLACES))
    return least_cpu_time(
        lambda: (catalog.match(["?"] * 200, *visits), retriever.around(position_km(*visits)))
    )


@pytest.mark.parametrize(
    ("places", "visits"),
    [
        pytest.param(around_the_user(0), VISITS, id="pile"),
        pytest.param(around_the_user(0.00036), VISITS, id="ring within the matching radius"),
        pytest.param(around_the_user(1), VISITS, id="wide ring"),
        pytest.param(
            (np.degrees(np.arcsin(2 * PART - 1)), np.degrees(ANGLE) - 180),
            (np.full(200, np.nan),) * 2,
            id="globe, for a user with no coordinates",
        ),
    ],
)
def test_no_catalogue_makes_one_users_look_ups_scan_it(places, visits):
    """A scan takes several hundred times as long as a look-up in a town."""
    town = catalog_at(*around_the_user(0.2 * np.sqrt(PART)))
    assert look_up_time(catalog_at(*places), visits) < 40 * look_up_time(town, VISITS)


def test_bounded_look_ups_find_what_a_scan_does_to_within_their_tolerance():
    latitude, longitude = around_the_user(0.1 * np.sqrt(PART))
    catalog, asked = catalog_at(latitude, longitude), (latitude[:30] + 3e-4, longitude[:30])
    metres = np.linalg.norm(on_sphere(*asked)[:, None] - on_sphere(latitude, longitude), axis=2)
    matched = catalog.match(["?"] * 30, *asked)
    assert (matched >= 0).all() and metres.min(1).max() < MATCH_RADIUS_METRES
    assert (metres[range(30), matched] < metres.min(1) + 1).all()
    found = Retriever.of(Places.of(catalog), np.zeros(PLACES)).around(position_km(*asked))[:, :NEAREST]
    assert (np.take_along_axis(metres, found, 1) <= 1.02 * np.sort(metres)[:, :NEAREST]).all()


def sales_step(table, index, **settings):
    job = plan_job(get_task("sales"), [table] * 3, None, settings=settings)
    step, state = job.spec.steps[index], job.start().for_silos.state
    query = step.stage.query(job.context, state)
    return lambda: job.population(job.units(table), secret=b"").clipped_sum(step, state, query)


def sales_table(path, series, days, options=None, **further):
    dates = np.datetime_as_string(np.datetime64("2020-01-01") + np.arange(days))
    keys = {"series_id": np.repeat(np.arange(series), days).astype(str), "date": np.tile(dates, series)}
    write_csv(keys | {"sales": (5 + np.arange(series * days) % 9).astype(str)} | further, path)
    return get_task("sales").read(path, options)


@pytest.mark.parametrize("step", [0, -1])
def test_columns_that_vary_in_one_series_alone_cannot_enlarge_its_regression(tmp_path, monkeypatch, step):
    rng, sizes, solve = np.random.default_rng(0), [], np.linalg.solve
    labels = {f"c{n}": [f"label-{each}" for each in rng.integers(999, size=400)] for n in range(8)}
    shared = [{"name": name, "kind": "text", "buckets": 64} for name in labels]
    table = sales_table(tmp_path / "sales.csv", 1, 400, **labels)
    monkeypatch.setattr(
        np.linalg, "solve", lambda gram, cross: sizes.append(gram.shape[-1]) or solve(gram, cross)
    )
    assert sales_step(table, step, shared=shared, known_ahead=list(labels))().any()
    assert max(sizes) == 400


def test_columns_that_a_silo_lacks_take_no_memory_for_a_large_units_rows(tmp_path):
    one_shop = ReadOptions(columns={"unit": "shop"})
    table, peaks = sales_table(tmp_path / "sales.csv", 500, 60, one_shop, shop=["a"] * 30_000), []
    for count in 0, 64:
        work = sales_step(table, 0, shared=[{"name": f"absent{n}", "kind": "number"} for n in range(count)])
        tracemalloc.start()
        assert work().any()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]
