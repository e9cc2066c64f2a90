"""ST-GAN on the shared track: what a user adds to a release, and what the coordinator does with the sum."""

import numpy as np
import torch
from torch import Tensor, nn

from fedkg.engine.plan import Step
from fedkg.task.context import Context
from fedkg.task.optimisers import adam_step, weights_of, with_weights
from fedkg.task.padding import bucket_length, padded
from fedkg.task.stage import (
    COORDINATOR_ONLY,
    READING,
    Batch,
    Gradient,
    Inputs,
    Query,
    State,
    Statistic,
    Total,
)
from fedkg.task.units import Unit
from fedkg.tasks.poi.stgan import adversarial, discriminator, generator, homes, spec
from fedkg.tasks.poi.stgan.atlas import atlas_of
from fedkg.tasks.poi.stgan.trails import Trails

FAKES = "discriminator_fakes.sequences"
"""Generated sequences, from which each unit draws its own. They depend on nothing but the public state."""
_HOMES_SUM = f"{COORDINATOR_ONLY}homes.sum"
_HOMES_STEPS = f"{COORDINATOR_ONLY}homes.steps"
_POOL = 256
_TARGETS = 16
_SHORTEST_PAST = 32
_GENERATOR_RATE = 0.12
DISCRIMINATOR_RATE = 0.05
BETAS = (0.6, 0.99)


def first_state() -> dict[str, Tensor]:
    return {
        **weights_of(generator.Generator(), generator.NAME),
        **weights_of(discriminator.Discriminator(), discriminator.NAME),
        **homes.start(),
    }


def generator_rate(done: int, steps: int) -> float:
    """Falls to zero, so that the last steps average the noise away."""
    return _GENERATOR_RATE * (1 - done / steps)


def _in_shape(moves: Inputs) -> Inputs:
    past = bucket_length(max(moves["earlier"].shape[-1], _SHORTEST_PAST))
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


class StGanTrack:
    """A `SharedTrack` for the stages of `spec.stages`. It passes the rest of the state through."""

    def __init__(self, context: Context) -> None:
        self._catalog = context.public
        self._seed = context.seed

    def start(self, earlier: State | None = None) -> State:
        state = first_state()
        state[FAKES] = torch.zeros(_POOL, discriminator.MOVES, discriminator.FEATURES)
        return {name: (earlier or {}).get(name, tensor) for name, tensor in state.items()}

    def encode(self, step: Step, state: State, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        atlas = atlas_of(self._catalog)
        if step.stage.name == spec.HOMES:
            index = homes.entries(unit, atlas)
            return None if index is None else {"index": index, "value": homes.VALUES}
        trails = Trails.of_units([unit], self._catalog)
        rows = trails.moves()
        if not len(rows):
            return None
        if step.stage.name == spec.LIKELIHOOD:
            return _in_shape(generator.describe_moves(trails, rng.permutation(rows)[:_TARGETS], atlas, rng))
        return {"real": discriminator.sequences_of(trails)[0]}

    def query(self, step: Step, state: State) -> Query:
        if step.stage.name == spec.HOMES:
            return Statistic(homes.SIZE)
        if step.stage.name == spec.LIKELIHOOD:
            return Gradient(
                with_weights(generator.Generator(), state, generator.NAME), _likelihood_loss, 10.0
            )

        return Gradient(_Contest(state), lambda contest, batch: contest(batch), 3.0)

    def apply_update(self, step: Step, state: State, total: Total | None) -> State:
        if total is not None:
            state = self._learn(step, state, total)
        rng = np.random.default_rng([self._seed, step.index])
        contested = step.stage.name in (spec.DISCRIMINATOR, spec.ADVERSARIAL) and step.ends_round
        if contested:
            fakes = adversarial.sample_fakes(state, self._catalog, _POOL, rng)
            weights, loss = adversarial.policy_gradient(state, self._catalog, fakes, rng)
            state = {**state, **weights, f"{READING}generator_adversarial_loss": loss}
        if contested or (step.stage.name == spec.LIKELIHOOD and step.ends_stage):
            state = self._with_new_fakes(state, rng)
        return state

    def _learn(self, step: Step, state: State, total: Total) -> State:
        if step.stage.name == spec.HOMES:
            steps = state.get(_HOMES_STEPS, torch.tensor(0)) + 1
            counts = state.get(_HOMES_SUM, 0) + total.vector.double()
            deviation = total.deviation / int(steps) ** 0.5
            shares = homes.estimate((counts / steps).numpy(), deviation, state, atlas_of(self._catalog))
            return {**state, **shares, _HOMES_SUM: counts, _HOMES_STEPS: steps}
        if step.stage.name == spec.LIKELIHOOD:
            rate = generator_rate(step.in_stage, step.stage.rounds * step.stage.steps)
            return adam_step(
                state, generator.NAME, generator.Generator(), total.vector, rate=rate, betas=BETAS
            )
        judge = discriminator.Discriminator()
        return adam_step(state, discriminator.NAME, judge, total.vector, rate=DISCRIMINATOR_RATE, betas=BETAS)

    def _with_new_fakes(self, state: State, rng: np.random.Generator) -> State:
        sequences = discriminator.sequences_of(adversarial.sample_fakes(state, self._catalog, _POOL, rng))
        # A user with one check-in has no sequence, so the others are repeated to fill the pool.
        return {**state, FAKES: torch.from_numpy(np.resize(sequences, state[FAKES].shape))}
