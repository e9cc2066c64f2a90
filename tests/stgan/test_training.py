from dataclasses import replace

import numpy as np
import pytest
import torch

from fedkg.engine.plan import lay_out
from fedkg.privacy.accounting import cost_of
from fedkg.privacy.clipping import read_total
from fedkg.task.context import Context
from fedkg.task.optimisers import with_weights
from fedkg.task.stage import COORDINATOR_ONLY, METRIC
from fedkg.tasks.poi.common.state_keys import POPULARITY, UNITS
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal import local_stgan, synthesis
from fedkg.tasks.poi.report import fidelity
from fedkg.tasks.poi.stgan import adversarial, discriminator, homes, rollout, training
from fedkg.tasks.poi.stgan.spatial_index import spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import Trajectories
from populations import population_of

STEPS = lay_out(training.stages(rounds=6, weight=1.0))
HOMES, FLOWS, LIKELIHOOD, DISCRIMINATOR, ADVERSARIAL = dict.fromkeys(step.stage.name for step in STEPS)


def start():
    return {**training.initial_state(None, None), UNITS: torch.tensor(0.0)}


@pytest.fixture(scope="module")
def context(town):
    return Context(settings=None, public=town, seed=0)


def train(context, units, steps):
    """The state after each stage, with the noise of epsilon 4."""
    population, rng = population_of(context, units), torch.Generator().manual_seed(0)
    state, after = start(), {}
    for step in steps:
        query, clip = step.stage.query(context, state), step.stage.clip
        deviation = clip / (cost_of(4.0, 1e-6) * step.share) ** 0.5
        total = read_total(query, population.clipped_sum(step, state, query), clip, deviation=deviation)
        noise = deviation * torch.randn(len(total.vector), generator=rng)
        after[step.stage.name] = state = step.stage.apply_update(
            context, step, state, replace(total, vector=total.vector + noise)
        )
    return after


@pytest.fixture(scope="module")
def states(context, regulars, units_of):
    return train(context, units_of(regulars), STEPS)


def divergences(synthetic, real, catalog):
    return fidelity.divergences(
        fidelity.distributions(real, catalog), fidelity.distributions(synthetic, catalog)
    )


@pytest.mark.parametrize("rounds", [1, 2, 10])
def test_every_phase_runs_and_the_weights_add_up(rounds):
    stages = training.stages(rounds, 0.25)
    assert sum(stage.weight for stage in stages) == pytest.approx(0.25)
    assert all(stage.name.startswith("stgan") and stage.rounds for stage in stages)


def test_noised_releases_teach_the_generator(states, context, town, regulars, units_of):
    before, after = (
        divergences(rollout.sample_units(state, town, 100, 0), units_of(regulars), town)
        for state in (start(), states[ADVERSARIAL])
    )
    for name in fidelity.EDGES:
        assert after[name] < 0.6 * before[name], name


def test_released_homes_lie_where_the_users_live(context, town, regulars_of, units_of):
    state = train(context, units_of(regulars_of(town, 600, west=True)), STEPS[:2])[HOMES]
    units = rollout.sample_units(state, town, 200, 0)
    assert np.mean([unit.rows["longitude"][0] < 0 for unit in units]) > 0.7
    assert np.mean([20 <= len(unit.rows["time"]) < 32 for unit in units]) > 0.8


def test_the_discriminator_learns_to_tell_real_from_generated(states, town, regulars, units_of):
    state = states[DISCRIMINATOR]
    real = torch.from_numpy(discriminator.sequences_of(Trajectories.of_units(units_of(regulars), town)))
    model = with_weights(discriminator.Discriminator(), state, discriminator.NAME)
    assert (
        discriminator.pair_loss(model, real, state[training.FAKES][: len(real)]).mean() < 2 * np.log(2) - 0.02
    )


@pytest.mark.parametrize("liking", [1, -1])
def test_the_policy_gradient_moves_towards_what_the_discriminator_calls_real(town, liking):
    def returns(state):
        fakes = adversarial.sample_fakes(state, town, 200, np.random.default_rng(0))
        return (fakes.visits > 0).mean()

    state, rng = training.untrained_state(), np.random.default_rng(1)
    # Of the discriminator's eight direct inputs, the third says whether a move is a return.
    state["discriminator.score.weight"][0, -6] = 3.0 * liking
    before = returns(state)
    for _ in range(4):
        state |= adversarial.policy_gradient(
            state, town, adversarial.sample_fakes(state, town, 60, rng), rng
        )[0]
    assert liking * (returns(state) - before) > 0.005


def test_a_discriminator_that_knows_nothing_leaves_the_generator_alone(town):
    state, rng = training.untrained_state(), np.random.default_rng(0)
    weights, loss = adversarial.policy_gradient(
        state, town, adversarial.sample_fakes(state, town, 8, rng), rng
    )
    assert float(loss) == pytest.approx(np.log(2))
    assert weights and all(torch.equal(state[name], tensor) for name, tensor in weights.items())


def test_what_silos_get_keeps_its_shapes_and_the_losses_are_published(states, context):
    last = states[ADVERSARIAL]
    sent = {name: (t.shape, t.dtype) for name, t in last.items() if not name.startswith(COORDINATOR_ONLY)}
    assert sent == {name: (t.shape, t.dtype) for name, t in start().items()}
    assert last[f"{METRIC}generator_adversarial_loss"] > 0


def test_a_job_survives_losing_every_step(context):
    state = {**start(), "other.weights": torch.ones(2)}
    for step in lay_out(training.stages(1, 1.0)):
        state = step.stage.apply_update(context, step, state, None)
    assert "other.weights" in state
    assert state[training.FAKES].any() and all(tensor.isfinite().all() for tensor in state.values())


@pytest.mark.parametrize("stage", [LIKELIHOOD, ADVERSARIAL])
def test_a_unit_adds_the_same_whoever_else_is_there(stage, states, context, town):
    step, state = next(step for step in STEPS if step.stage.name == stage), states[DISCRIMINATOR]
    units, query = rollout.sample_units(start(), town, 5, seed=0), step.stage.query(context, state)

    def total(some):
        return torch.from_numpy(population_of(context, some).clipped_sum(step, state, query)[:-3])

    alone = [total([unit]) for unit in units]
    assert all(0 < vector.norm() <= step.stage.clip + 1e-6 for vector in alone)
    assert torch.equal(total(units), sum(alone))


def test_users_off_the_map_or_with_one_check_in_add_what_they_can(context, units_of):
    nowhere = np.full(2, np.nan)
    table = CheckIns.from_rows(
        ["lost", "lost", "once", "unlisted", "unlisted"],
        ["x", "y", "p1", "x", "y"],
        range(5),
        [*nowhere, np.nan, 1, 2],
        [*nowhere, np.nan, 1, 2],
    )
    added = {
        (unit.id, step.stage.name)
        for unit in units_of(table)
        for step in STEPS
        if step.stage.encode(step.stage.prepare(context, start()), unit, np.random.default_rng(0))
    }
    moves = {("unlisted", name) for name in (LIKELIHOOD, DISCRIMINATOR, ADVERSARIAL)}
    assert added == {("once", HOMES), ("once", FLOWS)} | moves


def test_homes_fall_back_on_popularity_when_the_counts_are_all_noise(town):
    spatial_index, noise = spatial_index_of(town), np.random.default_rng(0).normal(0, 50, homes.SIZE)
    state = {POPULARITY: torch.from_numpy(town.longitude < 0).float()}
    shares = homes.estimate(noise, 60.0, state, spatial_index)[homes.CELL_SHARES].numpy()
    assert shares[np.unique(spatial_index.cell[town.longitude < 0])].sum() > 0.9


def test_a_silo_tunes_a_copy_towards_its_own_users(states, town, regulars_of, units_of):
    east, state = regulars_of(town, 40, west=False, seed=1), states[ADVERSARIAL]
    kept = {name: tensor.clone() for name, tensor in state.items()}
    own, common = (
        local_stgan.synthetic_check_ins(east, town, state, 60, 0),
        synthesis.sample(state, town, 60, 0),
    )
    tuned, untuned = (divergences(units_of(table), units_of(east), town) for table in (own, common))
    assert tuned["popularity"] < untuned["popularity"] and tuned["time gap"] < untuned["time gap"]
    assert abs(own.time.min() - east.time.min()) < 30 * 86_400
    assert all(torch.equal(state[name], tensor) for name, tensor in kept.items())


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_a_nearly_empty_silo_still_gets_synthetic_check_ins(town, regulars, rows):
    table = regulars.select(np.arange(len(regulars)) < rows)
    assert len(local_stgan.synthetic_check_ins(table, town, None, 3, 0).users) == 3
