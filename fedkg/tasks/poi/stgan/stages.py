"""ST-GAN on the shared track: what a user adds to a release, and what the coordinator does with the sum."""

import numpy as np
import torch
from torch import Tensor, nn

from fedkg.task.context import Context
from fedkg.task.optimisers import adam_step, weights_of, with_weights
from fedkg.task.padding import bucket_length, padded
from fedkg.task.stage import (
    COORDINATOR_ONLY,
    METRIC,
    Batch,
    Gradient,
    Inputs,
    Stage,
    State,
    Statistic,
    Step,
    Total,
)
from fedkg.task.units import Unit
from fedkg.tasks.poi.common.state_keys import sample_rate
from fedkg.tasks.poi.stgan import adversarial, discriminator, generator, homes
from fedkg.tasks.poi.stgan.spatial_index import SpatialIndex, spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import LONGEST, Trajectories

FAKES = "discriminator_fakes.sequences"
"""Generated sequences, from which each unit draws its own. They depend on nothing but the public state."""
_HOMES_SUM = f"{COORDINATOR_ONLY}homes.sum"
_HOMES_STEPS = f"{COORDINATOR_ONLY}homes.steps"
_POOL = 256
_TARGETS = 16
_GENERATOR_RATE = 0.12
DISCRIMINATOR_RATE = 0.05
BETAS = (0.6, 0.99)
# Wide, or the discriminator would take the typical user for everyone and push the rest out of the generator.
_PAIR_CLIP = 2.0


def first_state() -> dict[str, Tensor]:
    return {
        **weights_of(generator.Generator(), generator.NAME),
        **weights_of(discriminator.Discriminator(), discriminator.NAME),
        **homes.start(),
    }


def initial_state(earlier: State | None) -> State:
    state = first_state() | {FAKES: torch.zeros(_POOL, discriminator.MOVES, discriminator.FEATURES)}
    return {name: (earlier or {}).get(name, tensor) for name, tensor in state.items()}


def generator_rate(progress: float) -> float:
    """Falls to zero, so that the last steps average the noise away."""
    return _GENERATOR_RATE * (1 - progress)


def _in_shape(moves: Inputs) -> Inputs:
    past = bucket_length(moves["earlier"].shape[-1], LONGEST)
    widened = {name: padded(moves[name], past, axis=-1) for name in ("options", "earlier", "same_place")}
    return {name: padded(array, _TARGETS) for name, array in {**moves, **widened}.items()}


class _Contest(nn.Module):
    """The discriminator, judging each unit's sequence beside a fake of the unit's own drawing."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.judge = with_weights(discriminator.Discriminator(), state, discriminator.NAME)
        self.fakes = state[FAKES]

    def forward(self, batch: Batch) -> Tensor:
        own = (batch.uniform(1)[:, 0] * _POOL).long()
        return discriminator.pair_loss(self.judge, batch["real"], self.fakes[own])


def _likelihood_loss(module: nn.Module, batch: Batch) -> Tensor:
    # A fixed divisor gives a user with two check-ins less say than one with two hundred.
    loss: Tensor = (module(batch).weighted() * batch["counts"]).sum(1) / _TARGETS
    return loss


class _StGanStage(Stage[SpatialIndex]):
    def prepare(self, context: Context, state: State) -> SpatialIndex:
        return spatial_index_of(context.public)

    def sample_rate(self, context: Context, state: State) -> float:
        return sample_rate(state)


class Homes(_StGanStage):
    """Where histories start, and how long they are."""

    @staticmethod
    def encode(atlas: SpatialIndex, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        index = homes.entries(unit, atlas)
        return None if index is None else {"index": index, "value": homes.VALUES}

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(homes.SIZE)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is None:
            return state
        steps = state.get(_HOMES_STEPS, torch.tensor(0)) + 1
        counts = state.get(_HOMES_SUM, 0) + total.vector.double()
        deviation = total.deviation / int(steps) ** 0.5
        shares = homes.estimate((counts / steps).numpy(), deviation, state, spatial_index_of(context.public))
        return {**state, **shares, _HOMES_SUM: counts, _HOMES_STEPS: steps}


class Likelihood(_StGanStage):
    """The generator, by maximum likelihood."""

    @staticmethod
    def encode(atlas: SpatialIndex, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        trails = Trajectories.of_units([unit], atlas)
        rows = rng.permutation(trails.moves())[:_TARGETS]
        return _in_shape(generator.describe_moves(trails, rows, atlas, rng)) if len(rows) else None

    def query(self, context: Context, state: State) -> Gradient:
        return Gradient(with_weights(generator.Generator(), state, generator.NAME), _likelihood_loss, 10.0)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is not None:
            rate = generator_rate(step.progress)
            state = adam_step(
                state, generator.NAME, generator.Generator(), total.vector, rate=rate, betas=BETAS
            )
        return _with_new_fakes(context, state, _rng(context, step)) if step.ends_stage else state


class Discrimination(_StGanStage):
    """The discriminator, by binary cross-entropy. After each round the generator takes a REINFORCE step."""

    @staticmethod
    def encode(atlas: SpatialIndex, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        trails = Trajectories.of_units([unit], atlas)
        return {"real": discriminator.sequences_of(trails)[0]} if len(trails.moves()) else None

    def query(self, context: Context, state: State) -> Gradient:
        return Gradient(_Contest(state), lambda contest, batch: contest(batch), 3.0)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is not None:
            judge = discriminator.Discriminator()
            state = adam_step(
                state, discriminator.NAME, judge, total.vector, rate=DISCRIMINATOR_RATE, betas=BETAS
            )
        if not step.ends_round:
            return state
        rng = _rng(context, step)
        fakes = adversarial.sample_fakes(state, context.public, _POOL, rng)
        weights, loss = adversarial.policy_gradient(state, context.public, fakes, rng)
        return _with_new_fakes(
            context, {**state, **weights, f"{METRIC}generator_adversarial_loss": loss}, rng
        )


def stages(rounds: int, weight: float, *, last: type[Discrimination] = Discrimination) -> list[Stage]:
    """Where histories start, then the three phases. Their weights add up to `weight`."""
    return [
        Homes(name="stgan_homes", rounds=1, steps=2, weight=0.15 * weight),
        Likelihood(name="stgan_likelihood", rounds=rounds, steps=5, weight=0.65 * weight),
        Discrimination(name="stgan_discriminator", rounds=1, steps=6, weight=0.1 * weight, clip=_PAIR_CLIP),
        last(
            name="stgan_adversarial", rounds=(rounds + 2) // 3, steps=2, weight=0.1 * weight, clip=_PAIR_CLIP
        ),
    ]


def _rng(context: Context, step: Step) -> np.random.Generator:
    return np.random.default_rng([context.seed, step.index])


def _with_new_fakes(context: Context, state: State, rng: np.random.Generator) -> State:
    sequences = discriminator.sequences_of(adversarial.sample_fakes(state, context.public, _POOL, rng))
    # A user with one check-in has no sequence, so the others are repeated to fill the pool.
    return {**state, FAKES: torch.from_numpy(np.resize(sequences, state[FAKES].shape))}
