"""The shared track: what one user adds to each release, and what the coordinator makes of the totals."""

import math
from dataclasses import fields, replace

import numpy as np
import torch
from torch import Tensor

from fedkg.engine.plan import Step
from fedkg.task.context import Context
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
from fedkg.tasks.poi import config as spec
from fedkg.tasks.poi.common import examples, statistics
from fedkg.tasks.poi.common.examples import Examples
from fedkg.tasks.poi.common.history import History, latest
from fedkg.tasks.poi.common.places import Places
from fedkg.tasks.poi.common.released import COUNTS, DEVIATION, POPULARITY, UNITS, WEIGHTS
from fedkg.tasks.poi.common.scene import CONTEXT, World
from fedkg.tasks.poi.common.scorer import SHARED, first_guess, surprise
from fedkg.tasks.poi.shared import descent, gkd
from fedkg.tasks.poi.stgan.stages import StGanTrack

_HEARD = f"{COORDINATOR_ONLY}counts.heard"
_AVERAGE = f"{COORDINATOR_ONLY}recommender.average"
_TEACHER = f"{COORDINATOR_ONLY}recommender.teacher"

# The more targets a user has, the less of their clipped gradient is chance. That matters most, and costs
# least, when users are few.
TARGETS_IN_ALL = 50_000
# The shared models have about a thousand weights, and noise no longer matters with so many users. Past
# that, all users are counted for popularity, and each later stage takes a fresh sample of this size.
ENOUGH_USERS = 20_000


class SharedTrack:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._places = Places.of(context.public)
        self._stgan = StGanTrack(context)
        self._world: tuple[Tensor, World] | None = None
        self._synthetic: Examples | None = None

    def start(self, earlier: State | None = None) -> State:
        state = {
            WEIGHTS: earlier[WEIGHTS] if earlier else SHARED.start(self._context.seed, output=0.3),
            **descent.start(reduced=self._context.settings.stgan),
            POPULARITY: torch.zeros(len(self._places)),
            COUNTS: torch.zeros(statistics.size(self._places)),
            DEVIATION: torch.tensor(0.0),
            UNITS: torch.tensor(0.0),
        }
        return {**state, **self._stgan.start(earlier)} if self._context.settings.stgan else state

    def encode(self, step: Step, state: State, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        if step.stage.name == spec.STATISTICS:
            history = History.of(latest(unit.rows), self._places)
            index, value = statistics.contribution(history.place, statistics.manners(history), self._places)
            return {"index": index, "value": value} if len(index) else None
        if step.stage.name != spec.RECOMMENDER:
            return self._stgan.encode(step, state, unit, rng)
        targets = max(TARGETS_IN_ALL // max(int(state[UNITS]), 1), 3)
        found = examples.of_unit(unit.rows, self._world_in(state), targets, rng)
        if found is None:
            return None
        # A moment with little history behind it teaches little, so it has less say in the user's loss.
        say = found.context[:, CONTEXT.index("length")].add(0.7).sigmoid()
        inputs = found.tensors() | {"guess": first_guess(found), "say": say / say.sum()}
        return {name: padded(tensor.numpy(), bucket_length(len(found))) for name, tensor in inputs.items()}

    def query(self, step: Step, state: State) -> Query:
        if step.stage.name == spec.STATISTICS:
            return Statistic(statistics.size(self._places))
        portion = ENOUGH_USERS / max(float(state[UNITS]), ENOUGH_USERS)
        if step.stage.name == spec.RECOMMENDER:
            return Gradient(descent.Probe(state), _loss, largest_loss=6.0, portion=portion)
        return replace(self._stgan.query(step, state), portion=portion)

    def apply_update(self, step: Step, state: State, total: Total | None) -> State:
        if step.stage.name == spec.STATISTICS:
            state = state if total is None else _count(state, total)
            return self._with_popularity(state) if step.ends_stage else state
        if step.stage.name == spec.RECOMMENDER:
            return self._learn(step, state, total)
        state = self._stgan.apply_update(step, state, total)
        generator_done = step.ends_stage and step.stage == spec.stages(self._context.settings)[-2]
        synthetic = self._synthetic_examples(state) if generator_done else None
        return state if synthetic is None else descent.with_basis(state, synthetic, step.index)

    def _with_popularity(self, state: State) -> State:
        noisy = state[COUNTS][: len(self._places)].double().numpy()
        popularity = statistics.denoise(noisy, float(state[DEVIATION]), self._places)
        return {**state, POPULARITY: torch.from_numpy(popularity).float()}

    def _world_in(self, state: State) -> World:
        """Its search trees take a while to build, so the latest is kept."""
        if self._world is None or self._world[0] is not state[POPULARITY]:
            self._world = state[POPULARITY], World(self._places, _profile_in(state, self._places))
        return self._world[1]

    def _synthetic_examples(self, state: State) -> Examples | None:
        """The global synthetic data. The generator no longer changes, so they are sampled once."""
        context = self._context
        if self._synthetic is None and context.settings.stgan:
            self._synthetic = gkd.synthetic_examples(
                state, context.public, self._world_in(state), context.seed
            )
        return self._synthetic

    def _learn(self, step: Step, state: State, total: Total | None) -> State:
        steps = step.stage.rounds * step.stage.steps
        progress = step.in_stage / steps
        if step.position == 0:
            state = {**state, _TEACHER: state[WEIGHTS]}
        if total is not None:
            state = descent.step(state, _direction(step, state, total), progress)
        synthetic = self._synthetic_examples(state)
        if synthetic is not None and step.ends_round and self._context.settings.gkd:
            weights, loss = gkd.distil(state, state[_TEACHER], synthetic, progress)
            state = {**state, WEIGHTS: weights, f"{READING}gkd_loss": loss}
        # The mean over the second half holds far less noise than any one step's weights.
        newest = 1 / max(step.in_stage - steps // 2 + 1, 1)
        state = {**state, _AVERAGE: state.get(_AVERAGE, state[WEIGHTS]).lerp(state[WEIGHTS], newest)}
        if step.ends_stage:
            return {**state, WEIGHTS: state[_AVERAGE]}
        if synthetic is None or (step.in_stage + 1) % descent.STEPS_A_BASIS:
            return state
        return descent.with_basis(state, synthetic, step.index)


def _loss(probe: descent.Probe, batch: Batch) -> Tensor:
    targets = Examples(**{field.name: batch[field.name] for field in fields(Examples)})
    logits = batch["guess"] + SHARED(probe(len(batch)), targets)
    return (surprise(logits, targets.label) * batch["say"]).sum(1)


def _profile_in(state: State, places: Places) -> statistics.Profile:
    popularity, table = state[POPULARITY].numpy(), state[COUNTS][len(places) :].numpy()
    table = statistics.discounted(table, float(state[DEVIATION]), popularity, places)
    return statistics.Profile.of(np.concatenate([popularity, table]), places)


def _count(state: State, total: Total) -> State:
    """Every step releases the same counts, so keep their running mean."""
    heard = state.get(_HEARD, torch.tensor(0.0)) + 1
    return {
        **state,
        _HEARD: heard,
        COUNTS: state[COUNTS].lerp(total.vector, 1 / heard),
        UNITS: state[UNITS] + (total.units - state[UNITS]) / heard,
        DEVIATION: ((state[DEVIATION] * (heard - 1)).square() + total.deviation**2).sqrt() / heard,
    }


def _direction(step: Step, state: State, total: Total) -> Tensor:
    """The mean clipped gradient in units of the clip, shrunk where noise would swamp it."""
    noise = total.deviation * math.sqrt(len(total.vector))
    signal = min(max(float(state[UNITS]), 1), ENOUGH_USERS) * step.stage.clip
    # Scaling alone would take full strides on pure noise, and so would a count that noise has inflated.
    length = math.hypot(signal, noise)
    direction = total.vector / length * (signal / length) ** 2
    # No mean of clipped gradients is longer than the clip, whatever a silo sent.
    return direction / max(float(direction.norm()), 1)
