"""The shared track: what one user adds to each release, and what the coordinator makes of the totals."""

import math
from dataclasses import fields

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedkg.plan import Step
from fedkg.tasks.interface import Context
from fedkg.tasks.poi import examples, gkd, spec, statistics
from fedkg.tasks.poi.examples import Examples
from fedkg.tasks.poi.history import History, latest
from fedkg.tasks.poi.places import Places
from fedkg.tasks.poi.released import COUNTS, DEVIATION, POPULARITY, SCORER, UNITS, profile_in, scorer_in
from fedkg.tasks.poi.scene import World
from fedkg.tasks.poi.scorer import SHARED, Scorer, first_guess, surprise
from fedkg.tasks.poi.stgan.shared import StGanTrack
from fedkg.track import COORDINATOR_ONLY, READING, Batch, Gradient, Inputs, Query, State, Statistic, Total
from fedkg.unit import Unit
from fedkg.weights import weights_of

_HEARD = f"{COORDINATOR_ONLY}counts.heard"
_MOMENTUM = f"{COORDINATOR_ONLY}{SCORER}.momentum"
_AVERAGE = f"{COORDINATOR_ONLY}{SCORER}.average"
_TEACHER = f"{COORDINATOR_ONLY}{SCORER}.teacher"

# The more targets a user has, the less of their clipped gradient is chance. That matters most, and costs
# least, when users are few.
TARGETS_IN_ALL = 70_000
RATE = 2.0
INERTIA = 0.7


class SharedTrack:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._places = Places.of(context.public)
        self._stgan = StGanTrack(context)
        self._world: tuple[Tensor, World] | None = None
        self._synthetic: Examples | None = None

    def start(self, earlier: State | None = None) -> State:
        fresh = weights_of(Scorer(SHARED, self._context.seed), SCORER)
        state = {
            **{name: (earlier or {}).get(name, tensor) for name, tensor in fresh.items()},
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
        targets = max(TARGETS_IN_ALL // max(int(state[UNITS]), 1), 2)
        found = examples.of_unit(unit.rows, self._world_in(state), targets, rng)
        if found is None:
            return None
        inputs = found.tensors() | {
            "guess": first_guess(found),
            "say": torch.full([len(found)], 1 / len(found)),
        }
        return {name: tensor.numpy() for name, tensor in inputs.items()}

    def query(self, step: Step, state: State) -> Query:
        if step.stage.name == spec.STATISTICS:
            return Statistic(statistics.size(self._places))
        if step.stage.name == spec.RECOMMENDER:
            return Gradient(scorer_in(state), _loss, largest_loss=6.0)
        return self._stgan.query(step, state)

    def absorb(self, step: Step, state: State, total: Total | None) -> State:
        if step.stage.name == spec.STATISTICS:
            state = state if total is None else _count(state, total)
            return self._with_popularity(state) if step.ends_stage else state
        if step.stage.name == spec.RECOMMENDER:
            return self._learn(step, state, total)
        return self._stgan.absorb(step, state, total)

    def _with_popularity(self, state: State) -> State:
        noisy = state[COUNTS][: len(self._places)].double().numpy()
        popularity = statistics.denoise(noisy, float(state[DEVIATION]), self._places)
        return {**state, POPULARITY: torch.from_numpy(popularity).float()}

    def _world_in(self, state: State) -> World:
        """Its search trees take a while to build, so the latest is kept."""
        if self._world is None or self._world[0] is not state[POPULARITY]:
            self._world = state[POPULARITY], World(self._places, profile_in(state))
        return self._world[1]

    def _learn(self, step: Step, state: State, total: Total | None) -> State:
        scorer = scorer_in(state)
        before = weights = parameters_to_vector(scorer.parameters()).detach()
        steps = step.stage.rounds * step.stage.steps
        changed = {_TEACHER: before} if step.position == 0 else {}
        if total is not None:
            changed[_MOMENTUM] = state.get(_MOMENTUM, 0 * before).lerp(
                _direction(step, state, total), 1 - INERTIA
            )
            weights = before - RATE * min(1, 2.2 - 2 * step.in_stage / steps) * changed[_MOMENTUM]
        state = {**state, **changed}
        if step.ends_round and self._context.settings.gkd and self._context.settings.stgan:
            weights, readings = self._distil(step, state, weights)
            state = {**state, **readings}
        # The mean over the second half holds far less noise than any one step's weights.
        average = state.get(_AVERAGE, weights).lerp(weights, 1 / max(step.in_stage - steps // 2 + 1, 1))
        final = _scorer_of(average if step.ends_stage else weights)
        return {**state, _AVERAGE: average, **weights_of(final, SCORER)}

    def _distil(self, step: Step, state: State, weights: Tensor) -> tuple[Tensor, State]:
        context = self._context
        if self._synthetic is None:
            self._synthetic = gkd.synthetic_examples(
                state, context.public, self._world_in(state), context.seed
            )
        if self._synthetic is None:
            return weights, {}
        student = _scorer_of(weights)
        loss = gkd.distil(student, _scorer_of(state[_TEACHER]), self._synthetic, step.index)
        return parameters_to_vector(student.parameters()).detach(), {f"{READING}gkd_loss": loss}


def _loss(scorer: Scorer, batch: Batch) -> Tensor:
    targets = Examples(**{field.name: batch[field.name] for field in fields(Examples)})
    return (surprise(batch["guess"] + scorer(targets), targets.label) * batch["say"]).sum(1)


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
    direction = total.vector / math.hypot(max(float(state[UNITS]), 1) * step.stage.clip, noise)
    # No mean of clipped gradients is longer than the clip, whatever a silo sent.
    return direction / direction.norm().clamp(min=1)


def _scorer_of(weights: Tensor) -> Scorer:
    scorer = Scorer(SHARED)
    vector_to_parameters(weights.clone(), scorer.parameters())
    return scorer
