"""Synthetic check-ins as a table. The shared track, which has no tables, uses `rollout.sample_units`."""

import datetime
from dataclasses import replace

import numpy as np
from torch import Tensor

from fedkg.errors import InputError
from fedkg.tables.dates import EARLIEST, LATEST
from fedkg.task.optimisers import weights_of
from fedkg.task.stage import State
from fedkg.tasks.poi.common import place_profiles, statistics
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.places import places_of
from fedkg.tasks.poi.common.state_keys import COUNTS, DEVIATION, POPULARITY, PROFILES, PROFILES_DEVIATION
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.stgan import calibration, flows, generator, homes
from fedkg.tasks.poi.stgan.rollout import Biases, sample_trajectories
from fedkg.tasks.poi.stgan.trajectories import DAY, MAX_LENGTH

DEFAULT_START = datetime.date(2024, 1, 1)
_WEEK = 7 * DAY
_FOR_CALIBRATION = (flows.VALUES, flows.DEVIATION, COUNTS, DEVIATION, PROFILES, PROFILES_DEVIATION)


def generator_state(state: State) -> dict[str, Tensor]:
    """The part of a state that sampling reads."""
    kept = (f"{generator.NAME}.", homes.CELL_SHARES, homes.LENGTH_SHARES, POPULARITY)
    calibrates = _FOR_CALIBRATION if flows.VALUES in state and COUNTS in state else ()
    return {name: tensor for name, tensor in state.items() if name.startswith(kept) or name in calibrates}


def check_generator(state: State, catalog: Catalog, source: object) -> None:
    """Refuse what was read from `source` unless it is a whole generator for this catalogue."""
    if not state:
        raise InputError(f"{source} holds no shared generator; the methods private and published make one")
    expected = weights_of(generator.Generator(), generator.NAME) | homes.start()
    shapes = {name: tuple(tensor.shape) for name, tensor in expected.items()}
    if POPULARITY in state:
        shapes[POPULARITY] = (len(catalog),)
    if flows.VALUES in state:
        sizes = (flows.SIZE,), (), (statistics.size(places_of(catalog)),), (), (place_profiles.SIZE,), ()
        shapes |= dict(zip(_FOR_CALIBRATION, sizes, strict=True)) | {POPULARITY: (len(catalog),)}
    whole = shapes == {name: tuple(tensor.shape) for name, tensor in state.items()}
    if not whole or not all(tensor.isfinite().all() for tensor in state.values()):
        raise InputError(f"the generator in {source} is damaged, or comes from another version of fedkg")


def synthesize(
    state: State,
    catalog: Catalog,
    users: int,
    seed: int,
    start: datetime.date = DEFAULT_START,
    end: datetime.date | None = None,
) -> CheckIns:
    """Calibrated histories from `start` to `end` in UTC. They are moved by whole weeks, so weekdays stay."""
    first = (start - datetime.date(1970, 1, 1)).days * DAY
    last = LATEST if end is None else first + ((end - start).days + 1) * DAY
    if not (EARLIEST <= first <= LATEST - _WEEK and last <= LATEST):
        raise InputError("the dates must lie in the years 1901 to 2199")
    if last - first < _WEEK:
        raise InputError(f"the dates must span at least a week, and {start} to {end} do not")
    rng = np.random.default_rng([seed, 1])
    state, biases = calibration.calibrated(state, catalog, rng)
    table = sample(state, catalog, users, seed, biases=biases)
    begins, ends = table.time[table.starts[:-1]], table.time[table.starts[1:] - 1]
    shift = -((begins - first) // _WEEK) * _WEEK
    # A history that is shorter than the span may lie anywhere in it, and a longer one is cut.
    spare_weeks = 3 if end is None else np.maximum(last - 1 - ends - shift, 0) // _WEEK
    time = table.time + (shift + _WEEK * rng.integers(spare_weeks + 1, size=users))[table.user]
    return replace(table, time=time).select(time < last)


def sample(
    state: State,
    catalog: Catalog,
    users: int,
    seed: int,
    max_length: int = MAX_LENGTH,
    biases: Biases | None = None,
) -> CheckIns:
    """The histories of `users` synthetic users, each up to its first `max_length` check-ins."""
    paths = sample_trajectories(state, catalog, users, np.random.default_rng(seed), max_length, biases)
    names = np.array([f"synthetic-{number + 1}" for number in range(users)], object)
    place = paths.place
    return CheckIns.from_rows(
        names[np.cumsum(paths.position == 0) - 1],
        catalog.ids[place],
        paths.time,
        catalog.latitude[place],
        catalog.longitude[place],
        category=np.array([*catalog.categories, ""], object)[paths.category],
    )
