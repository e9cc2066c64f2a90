"""ST-GAN's stages: what a user adds to a release, and what the coordinator does with the sum."""

import numpy as np
import torch
from torch import Tensor, nn

from fedkg.task import stage
from fedkg.task.context import Context
from fedkg.task.earlier import Earlier
from fedkg.task.optimisers import adam_step, weights_of, with_weights
from fedkg.task.padding import padded
from fedkg.task.pooling import Estimate, pooled
from fedkg.task.stage import Batch, Gradient, Inputs, Stage, State, Statistic, Step, Total
from fedkg.task.units import Unit
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.running_mean import running_mean
from fedkg.tasks.poi.common.state_keys import sample_rate
from fedkg.tasks.poi.stgan import adversarial, discriminator, flows, generator, homes
from fedkg.tasks.poi.stgan.spatial_index import CELLS, SpatialIndex, spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import MAX_LENGTH, Trajectories

FAKES = "discriminator_fakes.sequences"
"""Generated sequences, from which each unit draws its own. They depend on nothing but the public state."""
_HOMES = "stgan_homes"
_HOMES_DEVIATION = f"{stage.COORDINATOR_ONLY}homes.deviation"
_HOMES_SUM = f"{stage.COORDINATOR_ONLY}homes.sum"
_HOMES_STEPS = f"{stage.COORDINATOR_ONLY}homes.steps"
# The sizes, rates and clip are tuned.
_ENOUGH_USERS = 5_000
"""For networks of about a hundred weights."""
_POOL = 256
_TARGETS = 8
_GENERATOR_RATE = 0.2
_DISCRIMINATOR_RATE = 0.05
_BETAS = (0.6, 0.99)
# A tighter clip would let the discriminator ignore unusual users, and the generator would then drop them.
_PAIR_CLIP = 2.0


def untrained_state() -> dict[str, Tensor]:
    return {
        **weights_of(generator.Generator(), generator.NAME),
        **weights_of(discriminator.Discriminator(), discriminator.NAME),
        **homes.start(),
    }


def initial_state(catalog: Catalog, earlier: Earlier | None) -> State:
    """Neither network has weights for single places or categories, so both suit any catalogue."""
    state = untrained_state() | {FAKES: torch.zeros(_POOL, discriminator.MOVES, discriminator.FEATURES)}
    fresh = {flows.VALUES: torch.zeros(flows.SIZE), flows.DEVIATION: torch.tensor(0.0)}
    if earlier is None:
        return state | fresh
    state = {name: earlier.state.get(name, tensor) for name, tensor in state.items()} | fresh
    estimate = Estimate.stored(earlier.state, _HOMES)
    if estimate is None and _HOMES_SUM in earlier.state:  # Release 0.1.0 kept only the sum.
        estimate = _homes_estimate(earlier.state, earlier.deviations[_HOMES])
    if estimate is None:
        return state
    return {**state, **homes.carried_over(estimate, earlier.context.public, catalog).as_state(_HOMES)}


def _homes_estimate(state: State, deviation: float) -> Estimate:
    """From this job's totals alone. Every user adds to one bin of lengths, so those bins count them."""
    total = state[_HOMES_SUM] / state[_HOMES_STEPS]
    lengths, value = total[CELLS:], float(homes.VALUES[1])
    units, spread = float(lengths.sum()) / value, deviation * len(lengths) ** 0.5 / value
    return Estimate.of(total, deviation, units=units, units_deviation=spread)


def update_generator(state: State, model: nn.Module, gradient: Tensor, progress: float) -> State:
    """One Adam step. The rate falls to zero, so that the last steps average the noise away."""
    rate = _GENERATOR_RATE * (1 - progress)
    return adam_step(state, generator.NAME, model, gradient, rate=rate, betas=_BETAS)


def update_discriminator(state: State, model: nn.Module, gradient: Tensor) -> State:
    return adam_step(state, discriminator.NAME, model, gradient, rate=_DISCRIMINATOR_RATE, betas=_BETAS)


def _padded_moves(moves: Inputs) -> Inputs:
    """To one shape, since a silo's batches are fuller the fewer shapes there are."""
    widened = {
        name: padded(moves[name], generator.MAX_PAST, axis=-1)
        for name in ("options", "earlier", "same_place")
    }
    return {name: padded(array, _TARGETS) for name, array in {**moves, **widened}.items()}


class _PairLoss(nn.Module):
    """The discriminator's loss on each unit's sequence and on a fake that the unit draws from the pool."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.discriminator = with_weights(discriminator.Discriminator(), state, discriminator.NAME)
        self.fakes = state[FAKES]

    def forward(self, batch: Batch) -> Tensor:
        own = (batch.uniform(1)[:, 0] * _POOL).long()
        return discriminator.pair_loss(self.discriminator, batch["real"], self.fakes[own])


def _likelihood_loss(module: nn.Module, batch: Batch) -> Tensor:
    # A fixed divisor gives a user with two check-ins less weight than one with two hundred.
    loss: Tensor = (module(batch).weighted() * batch["mask"]).sum(1) / _TARGETS
    return loss


class _StGanStage(Stage[SpatialIndex]):
    def prepare(self, context: Context, state: State) -> SpatialIndex:
        return spatial_index_of(context.public)

    def sample_rate(self, context: Context, state: State) -> float:
        return sample_rate(state)


class Homes(_StGanStage):
    """Where histories start, and how long they are."""

    @staticmethod
    def encode(index: SpatialIndex, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        entries = homes.entries(unit, index)
        return None if entries is None else {"index": entries, "value": homes.VALUES}

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(homes.SIZE)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is not None:
            state = {
                **state,
                _HOMES_SUM: state.get(_HOMES_SUM, 0) + total.vector.double(),
                _HOMES_STEPS: state.get(_HOMES_STEPS, torch.tensor(0)) + 1,
                _HOMES_DEVIATION: torch.tensor(total.deviation, dtype=torch.float64),
            }
        if not step.ends_stage:
            return state
        estimate, own = Estimate.stored(state, _HOMES), None
        if _HOMES_DEVIATION in state:
            deviation = float(state[_HOMES_DEVIATION]) / int(state[_HOMES_STEPS]) ** 0.5
            own = _homes_estimate(state, deviation)
        if own and not estimate:
            estimate, counts = own, own.total
        elif estimate := pooled(estimate, own):
            counts, deviation = estimate.with_one_deviation()
        else:
            return state
        shares = homes.estimate(counts.numpy(), deviation, state, spatial_index_of(context.public))
        return {**state, **shares, **estimate.as_state(_HOMES)}


class Flows(_StGanStage):
    """Moves between regions, and busy hours and weekdays. `calibration` fits the generator to them."""

    @staticmethod
    def encode(index: SpatialIndex, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        rows = np.flatnonzero(unit.rows["place"] >= 0)[-MAX_LENGTH:]
        if not len(rows):
            return None
        entry, value = flows.entries(
            np.zeros_like(rows), unit.rows["place"][rows], unit.rows["time"][rows], index
        )
        return {"index": entry, "value": value}

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(flows.SIZE)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        return state if total is None else running_mean(state, total, flows.VALUES, flows.DEVIATION)


class _NetworkStage(_StGanStage):
    def sample_rate(self, context: Context, state: State) -> float:
        return sample_rate(state, _ENOUGH_USERS)


class Likelihood(_NetworkStage):
    """The generator, by maximum likelihood."""

    @staticmethod
    def encode(index: SpatialIndex, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        paths = Trajectories.of_units([unit], index)
        rows = rng.permutation(paths.moves())[:_TARGETS]
        return _padded_moves(generator.move_features(paths, rows, index, rng)) if len(rows) else None

    def query(self, context: Context, state: State) -> Gradient:
        return Gradient(
            with_weights(generator.Generator(), state, generator.NAME), _likelihood_loss, 10.0, hooks=True
        )

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is not None:
            state = update_generator(state, generator.Generator(), total.vector, step.progress)
        return _with_new_fakes(context, state, _rng(context, step)) if step.ends_stage else state


class Adversarial(_NetworkStage):
    """The discriminator, by binary cross-entropy. After each round the generator takes a REINFORCE step."""

    @staticmethod
    def encode(index: SpatialIndex, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        paths = Trajectories.of_units([unit], index)
        return {"real": discriminator.sequences_of(paths)[0]} if len(paths.moves()) else None

    def query(self, context: Context, state: State) -> Gradient:
        return Gradient(_PairLoss(state), lambda loss, batch: loss(batch), 3.0, hooks=True)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is not None:
            state = update_discriminator(state, discriminator.Discriminator(), total.vector)
        if not step.ends_round:
            return state
        rng = _rng(context, step)
        fakes = adversarial.sample_fakes(state, context.public, _POOL, rng)
        weights, loss = adversarial.policy_gradient(state, context.public, fakes, rng)
        state = {**state, **weights, f"{stage.METRIC}generator_adversarial_loss": loss}
        return _with_new_fakes(context, state, rng)


def stages(rounds: int, weight: float, *, last: type[Adversarial] = Adversarial) -> list[Stage]:
    """Two histograms, then the three phases. Their weights add up to `weight`."""
    return [
        Homes(name=_HOMES, rounds=1, steps=2, weight=0.15 * weight),
        Flows(name="stgan_flows", rounds=1, steps=1, weight=0.25 * weight),
        Likelihood(name="stgan_likelihood", rounds=rounds, steps=2, weight=0.54 * weight),
        Adversarial(name="stgan_discriminator", rounds=1, steps=2, weight=0.04 * weight, clip=_PAIR_CLIP),
        last(name="stgan_adversarial", rounds=1, steps=1, weight=0.02 * weight, clip=_PAIR_CLIP),
    ]


def _rng(context: Context, step: Step) -> np.random.Generator:
    return np.random.default_rng([context.seed, step.index])


def _with_new_fakes(context: Context, state: State, rng: np.random.Generator) -> State:
    sequences = discriminator.sequences_of(adversarial.sample_fakes(state, context.public, _POOL, rng))
    # A user with one check-in has no sequence, so the others are repeated to fill the pool.
    return {**state, FAKES: torch.from_numpy(np.resize(sequences, state[FAKES].shape))}
