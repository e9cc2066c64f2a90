"""A silo's local ST-GAN. It trains without differential privacy, so nothing here may ever feed a release."""

from dataclasses import replace

import numpy as np
import torch

from fedkg.task.context import Context
from fedkg.task.optimisers import with_weights
from fedkg.task.stage import State
from fedkg.task.units import Unit
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.state_keys import POPULARITY
from fedkg.tasks.poi.data import tables
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.synthesis import sample
from fedkg.tasks.poi.stgan import discriminator, generator, homes, training
from fedkg.tasks.poi.stgan.adversarial import flat_gradient, policy_gradient, sample_fakes
from fedkg.tasks.poi.stgan.rollout import FIRST_DAY
from fedkg.tasks.poi.stgan.spatial_index import spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import DAY, Trajectories

# The sizes and step counts are tuned.
_MAX_COUNTED = 50_000
_MAX_USERS = 2_000
_MAX_MOVES = 1_000
_LIKELIHOOD_STEPS = 20
_DISCRIMINATOR_STEPS = (8, 3)
"""Before each policy-gradient step."""
_MAX_LENGTH = 96
"""Sampling costs about a millisecond a step, however few users take it."""
_PAIRS = 96


def synthetic_check_ins(
    table: CheckIns, catalog: Catalog, state: State | None, users: int, seed: int
) -> CheckIns:
    """Tune a copy of the shared ST-GAN, or a new one, and sample histories that start when the silo's do."""
    synthetic = sample(tune(table, catalog, state, seed), catalog, users, seed, _MAX_LENGTH)
    days = int(table.time.min()) // DAY - FIRST_DAY if len(table) else 0
    return replace(synthetic, time=synthetic.time + days * DAY)


def tune(table: CheckIns, catalog: Catalog, state: State | None, seed: int) -> State:
    """Fits homes, then maximum likelihood, then the adversarial game, with no clipping and no noise."""
    rng = np.random.default_rng(seed)
    state = state or {}
    tuned: State = {name: state.get(name, first) for name, first in training.untrained_state().items()}
    everyone = tables.units(table, Context(settings=None, public=catalog, seed=seed))
    units = [everyone[number] for number in rng.permutation(len(everyone))[:_MAX_COUNTED]]
    if not units:
        return tuned
    tuned = {**tuned, **_own_homes(units, catalog, state)}
    paths = Trajectories.of_units(units[:_MAX_USERS], catalog)
    if not len(paths.moves()):
        return tuned
    tuned = _fit_likelihood(tuned, paths, catalog, rng)
    real = torch.from_numpy(discriminator.sequences_of(paths))
    for steps in _DISCRIMINATOR_STEPS:
        fakes = sample_fakes(tuned, catalog, _PAIRS, rng)
        tuned = _fit_discriminator(tuned, real, fakes, steps, rng)
        tuned = {**tuned, **policy_gradient(tuned, catalog, fakes, rng)[0]}
    return tuned


def _own_homes(units: list[Unit], catalog: Catalog, state: State) -> State:
    """The silo's exact histograms, and its places' visitors with the shared popularity as a small prior."""
    spatial_index = spatial_index_of(catalog)
    visited = np.concatenate([np.unique(unit.rows["place"]) for unit in units])
    visitors = np.bincount(visited[visited >= 0], minlength=len(catalog))
    prior = homes.popularity_in(state, len(catalog))
    popularity = visitors + prior * (0.1 * max(visitors.sum(), 1) / prior.sum())
    own = {POPULARITY: torch.from_numpy(popularity).float()}
    counts = np.zeros(homes.SIZE)
    for index in (homes.entries(unit, spatial_index) for unit in units):
        if index is not None:
            counts[index] += homes.VALUES
    return own | homes.estimate(counts, 0.0, own, spatial_index)


def _fit_likelihood(state: State, real: Trajectories, catalog: Catalog, rng: np.random.Generator) -> State:
    rows = rng.permutation(real.moves())[:_MAX_MOVES]
    # Two batches, so that early moves are not padded to the long histories of late ones.
    parts = np.array_split(rows[np.argsort(real.position[rows])], [len(rows) * 2 // 3])
    batches = [generator.move_tensors(real, part, catalog, rng) for part in parts]
    model = generator.Generator()
    for done in range(_LIKELIHOOD_STEPS):
        with_weights(model, state, generator.NAME)
        gradient = flat_gradient(torch.cat([model(batch).weighted() for batch in batches]).mean(), model)
        state = training.update_generator(state, model, gradient, done / _LIKELIHOOD_STEPS)
    return state


def _fit_discriminator(
    state: State, real: torch.Tensor, fakes: Trajectories, steps: int, rng: np.random.Generator
) -> State:
    fake = torch.from_numpy(discriminator.sequences_of(fakes))
    model = discriminator.Discriminator()
    for _ in range(steps if len(fake) else 0):
        with_weights(model, state, discriminator.NAME)
        pairs = (each[rng.integers(len(each), size=_PAIRS)] for each in (real, fake))
        gradient = flat_gradient(discriminator.pair_loss(model, *pairs).mean(), model)
        state = training.update_discriminator(state, model, gradient)
    return state
