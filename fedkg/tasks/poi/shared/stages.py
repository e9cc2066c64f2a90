"""The stages of a next-place job: popularity counts, places' hours, ST-GAN, then the shared scorer."""

import math
from dataclasses import dataclass, fields, replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fedkg.task import stage
from fedkg.task.context import Context
from fedkg.task.earlier import Earlier
from fedkg.task.padding import bucket_length, padded
from fedkg.task.stage import Batch, Gradient, Inputs, Stage, State, Statistic, Step, Total
from fedkg.task.units import Unit
from fedkg.tasks.poi.common import candidate_sampling, examples, place_hours, state_keys, statistics
from fedkg.tasks.poi.common.candidate_pool import PlaceIndex
from fedkg.tasks.poi.common.candidate_set import CONTEXT_FEATURES
from fedkg.tasks.poi.common.examples import Examples
from fedkg.tasks.poi.common.history import Array, History
from fedkg.tasks.poi.common.places import Places, places_of
from fedkg.tasks.poi.common.running_mean import running_mean
from fedkg.tasks.poi.common.scorer import SHARED, cross_entropy, prior_logits
from fedkg.tasks.poi.common.state_keys import (
    COUNTS,
    DEVIATION,
    HOURS,
    HOURS_DEVIATION,
    POPULARITY,
    UNITS,
    WEIGHTS,
)
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.shared import counts, gkd, natural_gradient
from fedkg.tasks.poi.stgan import flows, homes, training

_AVERAGE = f"{stage.COORDINATOR_ONLY}recommender.average"
_TEACHER = f"{stage.COORDINATOR_ONLY}recommender.teacher"

# Tuned. More targets per user reduce the sampling variance of a clipped gradient. That matters most, and
# costs least, when users are few.
TOTAL_TARGETS = 30_000

_MAX_COUNT = 1e10
STATE_BOUNDS = {
    COUNTS: (-_MAX_COUNT, _MAX_COUNT),
    UNITS: (-_MAX_COUNT, _MAX_COUNT),
    POPULARITY: (0.0, _MAX_COUNT),
    DEVIATION: (0.0, _MAX_COUNT),
    HOURS: (-_MAX_COUNT, _MAX_COUNT),
    HOURS_DEVIATION: (0.0, _MAX_COUNT),
    flows.VALUES: (-_MAX_COUNT, _MAX_COUNT),
    flows.DEVIATION: (0.0, _MAX_COUNT),
    homes.CELL_SHARES: (0.0, 1.0),
    homes.LENGTH_SHARES: (0.0, 1.0),
}


def stages(settings: PlaceSettings) -> list[Stage]:
    """The budget's split is tuned: 40% for counts, 20% for hours, 10% for ST-GAN and 30% for the scorer."""
    return [
        Counts(name="statistics", rounds=1, steps=9, weight=0.4),
        Hours(name="hours", rounds=1, steps=5, weight=0.2),
        *(training.stages(settings.rounds, 0.1, last=_AdversarialThenBasis) if settings.stgan else ()),
        Recommender(
            name="recommender",
            rounds=settings.rounds,
            steps=settings.steps,
            weight=0.3,
            clip=0.15,
            personalise=settings.refit_each_round,
        ),
    ]


def stages_of_version_1(settings: PlaceSettings) -> list[Stage]:
    """The plan that stored jobs of 0.1.0 followed, by which their history and their cost are read."""
    now = {each.name: each for each in stages(settings)}
    plan = {
        "statistics": (1, 7, 0.3),
        "stgan_homes": (1, 2, 0.15 * 0.1),
        "stgan_likelihood": (settings.rounds, 5, 0.65 * 0.1),
        "stgan_discriminator": (1, 6, 0.1 * 0.1),
        "stgan_adversarial": ((settings.rounds + 2) // 3, 2, 0.1 * 0.1),
        "recommender": (settings.rounds, settings.steps, 0.6),
    }
    return [
        replace(now[name], rounds=rounds, steps=steps, weight=weight)
        for name, (rounds, steps, weight) in plan.items()
        if name in now
    ]


def initial_state(context: Context, earlier: Earlier | None) -> State:
    places = places_of(context.public)
    state = {
        WEIGHTS: earlier.state[WEIGHTS] if earlier else SHARED.start(context.seed, output=0.3),
        **natural_gradient.start(reduced=context.settings.stgan),
        POPULARITY: torch.zeros(len(places)),
        COUNTS: torch.zeros(statistics.size(places)),
        DEVIATION: torch.tensor(0.0),
        UNITS: torch.tensor(0.0),
        HOURS: torch.zeros(place_hours.SIZE),
        HOURS_DEVIATION: torch.tensor(0.0),
        **(counts.carried_over(earlier, context.public) if earlier else {}),
    }
    return {**state, **training.initial_state(context.public, earlier)} if context.settings.stgan else state


class Counts(Stage[Places]):
    """Each place's visitors and each category's hours. Every step releases the same counts again."""

    def prepare(self, context: Context, state: State) -> Places:
        return places_of(context.public)

    @staticmethod
    def encode(places: Places, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        index, value = statistics.contribution(History.of_one(unit.rows, places), places)
        return {"index": index, "value": value} if len(index) else None

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(statistics.size(places_of(context.public)))

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        state = state if total is None else counts.with_total(state, total)
        if not step.ends_stage:
            return state
        state, places = counts.pooled_with_earlier(state), places_of(context.public)
        noisy = state[COUNTS][: len(places)].double().numpy()
        popularity = statistics.denoise(noisy, float(state[DEVIATION]), places)
        return {**state, POPULARITY: torch.from_numpy(popularity).float()}


class Hours(Stage[tuple[Places, Array]]):
    """The hours of the places that the counts show to be popular. Every step releases the same sum again."""

    def prepare(self, context: Context, state: State) -> tuple[Places, Array]:
        popular = place_hours.popular_places(state[POPULARITY].numpy(), float(state[DEVIATION]))
        return places_of(context.public), popular

    @staticmethod
    def encode(prepared: tuple[Places, Array], unit: Unit, rng: np.random.Generator) -> Inputs | None:
        places, popular = prepared
        index, value = place_hours.contribution(History.of_one(unit.rows, places), popular)
        return {"index": index, "value": value} if len(index) else None

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(place_hours.SIZE)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        return state if total is None else running_mean(state, total, HOURS, HOURS_DEVIATION)


class _AdversarialThenBasis(training.Adversarial):
    """ST-GAN's last stage. The finished generator gives the scorer its first natural gradient basis."""

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        state = super().apply_update(context, step, state, total)
        synthetic = _synthetic_examples(context, state) if step.ends_stage else None
        return state if synthetic is None else natural_gradient.with_basis(state, synthetic, step.index)


@dataclass(frozen=True)
class _Sampling:
    place_index: PlaceIndex
    targets: int
    """How many of each user's check-ins to learn from."""


class Recommender(Stage[_Sampling]):
    """The shared scorer: natural gradient steps, GKD after each round, and iterate averaging."""

    def prepare(self, context: Context, state: State) -> _Sampling:
        targets = max(TOTAL_TARGETS // max(int(state[UNITS]), 1), 3)
        return _Sampling(_place_index(context, state), min(targets, candidate_sampling.MAX_TARGETS))

    def sample_rate(self, context: Context, state: State) -> float:
        return state_keys.sample_rate(state)

    @staticmethod
    def encode(sampling: _Sampling, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        found = examples.of_unit(unit.rows, sampling.place_index, sampling.targets, rng)
        if found is None:
            return None
        # A target with a short history is less informative, so it weighs less in the user's loss.
        weight = found.context[:, CONTEXT_FEATURES.index("log_history_length")].add(0.7).sigmoid()
        inputs = found.tensors() | {"prior": prior_logits(found), "sample_weight": weight / weight.sum()}
        length = bucket_length(len(found), sampling.targets)
        return {name: padded(tensor.numpy(), length) for name, tensor in inputs.items()}

    def query(self, context: Context, state: State) -> Gradient:
        return Gradient(natural_gradient.BasisProjection(state), _loss, max_loss=6.0, hooks=True)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if step.position == 0:
            state = {**state, _TEACHER: state[WEIGHTS]}
        if total is not None:
            state = natural_gradient.step(state, self._direction(state, total), step.progress)
        synthetic = _synthetic_examples(context, state)
        if synthetic is not None and step.ends_round and context.settings.gkd:
            weights, loss = gkd.distil(state, state[_TEACHER], synthetic, step.progress)
            state = {**state, WEIGHTS: weights, f"{stage.METRIC}gkd_loss": loss}
        # Polyak averaging over the second half removes most of the noise in any one step's weights.
        new_share = 1 / max(step.in_stage - self.total_steps // 2 + 1, 1)
        state = {**state, _AVERAGE: state.get(_AVERAGE, state[WEIGHTS]).lerp(state[WEIGHTS], new_share)}
        if step.ends_stage:
            return {**state, WEIGHTS: state[_AVERAGE]}
        if synthetic is None or (step.in_stage + 1) % natural_gradient.STEPS_PER_BASIS:
            return state
        return natural_gradient.with_basis(state, synthetic, step.index)

    def _direction(self, state: State, total: Total) -> Tensor:
        """The mean clipped gradient in units of the clip, shrunk where noise would swamp it."""
        noise = total.deviation * math.sqrt(len(total.vector))
        signal = min(max(float(state[UNITS]), 1), state_keys.ENOUGH_USERS) * self.clip
        # Normalising alone would take full steps on pure noise, or when noise inflates the count of
        # users. The Wiener factor, (signal / length)², shrinks them.
        length = math.hypot(signal, noise)
        direction = total.vector / length * (signal / length) ** 2
        # No mean of clipped gradients is longer than the clip, whatever a silo sent.
        return direction / max(float(direction.norm()), 1)


def _loss(projection: natural_gradient.BasisProjection, batch: Batch) -> Tensor:
    targets = Examples(**{field.name: batch[field.name] for field in fields(Examples)})
    logits = batch["prior"] + SHARED(projection(len(batch)), targets)
    return (cross_entropy(logits, targets.label) * batch["sample_weight"]).sum(1)


def _place_index(context: Context, state: State) -> PlaceIndex:
    places = places_of(context.public)
    popularity, table = state[POPULARITY].numpy(), state[COUNTS][len(places) :].numpy()
    table = statistics.discounted(table, float(state[DEVIATION]), popularity, places)
    return PlaceIndex(places, statistics.PlaceCounts.of(np.concatenate([popularity, table]), places))


# The coordinator's cache of each job's synthetic examples. The `FAKES` tensor identifies their generator.
_sampled: WeakKeyDictionary[Context, tuple[Tensor, Examples | None]] = WeakKeyDictionary()


def _synthetic_examples(context: Context, state: State) -> Examples | None:
    """The global synthetic data. The generator no longer changes, so they are sampled once."""
    if not context.settings.stgan:
        return None
    if context not in _sampled or _sampled[context][0] is not state[training.FAKES]:
        found = gkd.synthetic_examples(state, context.public, _place_index(context, state), context.seed)
        _sampled[context] = state[training.FAKES], found
    return _sampled[context][1]
