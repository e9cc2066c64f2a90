"""Synthetic check-ins as a table. The shared track uses `walk.sample_units`, which needs no table class."""

import numpy as np
from torch import Tensor

from fedkg.errors import InputError
from fedkg.task.optimisers import weights_of
from fedkg.task.stage import State
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.stgan import generator, homes
from fedkg.tasks.poi.stgan.rollout import sample_trajectories
from fedkg.tasks.poi.stgan.trajectories import LONGEST


def generator_state(state: State) -> dict[str, Tensor]:
    """The part of a state that sampling reads."""
    kept = (f"{generator.NAME}.", homes.CELL_SHARES, homes.LENGTH_SHARES, homes.POPULARITY)
    return {name: tensor for name, tensor in state.items() if name.startswith(kept)}


def check_generator(state: State, catalog: Catalog, source: object) -> None:
    """Refuse what was read from `source` unless it is a whole generator for this catalogue."""
    if not state:
        raise InputError(f"{source} holds no shared generator; the methods private and published make one")
    expected = weights_of(generator.Generator(), generator.NAME) | homes.start()
    shapes = {name: tuple(tensor.shape) for name, tensor in expected.items()}
    if homes.POPULARITY in state:
        shapes[homes.POPULARITY] = (len(catalog),)
    whole = shapes == {name: tuple(tensor.shape) for name, tensor in state.items()}
    if not whole or not all(tensor.isfinite().all() for tensor in state.values()):
        raise InputError(f"the generator in {source} is damaged, or comes from another version of fedkg")


def sample(state: State, catalog: Catalog, users: int, seed: int, longest: int = LONGEST) -> CheckIns:
    """The histories of `users` synthetic users, each up to its first `longest` check-ins."""
    trails = sample_trajectories(state, catalog, users, np.random.default_rng(seed), longest)
    names = np.array([f"synthetic-{number + 1}" for number in range(users)], object)
    place = trails.place
    return CheckIns.from_rows(
        names[np.cumsum(trails.position == 0) - 1],
        catalog.ids[place],
        trails.time,
        catalog.latitude[place],
        catalog.longitude[place],
        category=np.array([*catalog.categories, ""], object)[trails.category],
    )
