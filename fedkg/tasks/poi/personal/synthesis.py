"""Synthetic check-ins as a table. The shared track, which has no tables, uses `rollout.sample_units`."""

import numpy as np
from torch import Tensor

from fedkg.errors import InputError
from fedkg.task.optimisers import weights_of
from fedkg.task.stage import State
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.state_keys import POPULARITY
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.stgan import generator, homes
from fedkg.tasks.poi.stgan.rollout import sample_trajectories
from fedkg.tasks.poi.stgan.trajectories import MAX_LENGTH


def generator_state(state: State) -> dict[str, Tensor]:
    """The part of a state that sampling reads."""
    kept = (f"{generator.NAME}.", homes.CELL_SHARES, homes.LENGTH_SHARES, POPULARITY)
    return {name: tensor for name, tensor in state.items() if name.startswith(kept)}


def check_generator(state: State, catalog: Catalog, source: object) -> None:
    """Refuse what was read from `source` unless it is a whole generator for this catalogue."""
    if not state:
        raise InputError(f"{source} holds no shared generator; the methods private and published make one")
    expected = weights_of(generator.Generator(), generator.NAME) | homes.start()
    shapes = {name: tuple(tensor.shape) for name, tensor in expected.items()}
    if POPULARITY in state:
        shapes[POPULARITY] = (len(catalog),)
    whole = shapes == {name: tuple(tensor.shape) for name, tensor in state.items()}
    if not whole or not all(tensor.isfinite().all() for tensor in state.values()):
        raise InputError(f"the generator in {source} is damaged, or comes from another version of fedkg")


def sample(state: State, catalog: Catalog, users: int, seed: int, max_length: int = MAX_LENGTH) -> CheckIns:
    """The histories of `users` synthetic users, each up to its first `max_length` check-ins."""
    paths = sample_trajectories(state, catalog, users, np.random.default_rng(seed), max_length)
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
