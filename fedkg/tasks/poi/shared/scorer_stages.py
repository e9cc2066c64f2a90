"""The stages that train the shared scorers: natural gradient steps, GKD, and iterate averaging."""

import math
from dataclasses import dataclass, fields, replace
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from fedkg.task import stage
from fedkg.task.context import Context
from fedkg.task.earlier import Earlier
from fedkg.task.padding import bucket_length, padded
from fedkg.task.stage import Batch, Gradient, Inputs, Stage, State, Step, Total
from fedkg.task.units import Unit
from fedkg.tasks.poi.common import discovery_set, examples, place_profiles, state_keys, statistics
from fedkg.tasks.poi.common.candidate_pool import PlaceIndex
from fedkg.tasks.poi.common.candidate_set import CONTEXT_FEATURES
from fedkg.tasks.poi.common.examples import Examples
from fedkg.tasks.poi.common.places import places_of
from fedkg.tasks.poi.common.scorer import SHARED, SHARED_DISCOVERY, cross_entropy, prior_logits
from fedkg.tasks.poi.common.state_keys import COUNTS, DEVIATION, DISCOVERY_WEIGHTS, POPULARITY, UNITS, WEIGHTS
from fedkg.tasks.poi.shared import gkd
from fedkg.tasks.poi.shared.natural_gradient import BasisProjection, NaturalGradient
from fedkg.tasks.poi.stgan import homes, training
from fedkg.tasks.poi.stgan.rollout import sample_units

# All of these are tuned.
RECOMMENDER = NaturalGradient(
    scorer=SHARED,
    weights=WEIGHTS,
    basis="basis.directions",
    directions=384,
    damping=0.5,
    rate=0.2,
    max_step_norm=1.0,
)
DISCOVERY = NaturalGradient(
    scorer=SHARED_DISCOVERY,
    weights=DISCOVERY_WEIGHTS,
    basis="discovery_basis.directions",
    directions=256,
    damping=0.25,
    rate=0.9,
    max_step_norm=1.5,
)
TOTAL_TARGETS = 30_000
"""More targets per user reduce the sampling variance of a clipped gradient. That matters most, and costs
least, when users are few."""
MIN_TARGETS, MAX_TARGETS = 4, 16
SYNTHETIC_CHECK_INS, MAX_SYNTHETIC_USERS = 8_000, 600


def initial_state(context: Context, earlier: Earlier | None) -> State:
    """Neither scorer has weights for single places or categories, so both suit any catalogue."""
    prior = [discovery_set.PRIOR.get(name, 0.0) for name in discovery_set.FEATURES]
    untrained = {
        WEIGHTS: SHARED.start(context.seed, output=0.3),
        DISCOVERY_WEIGHTS: SHARED_DISCOVERY.linear(SHARED_DISCOVERY.start(context.seed, output=0.3), prior),
    }
    return {
        **{name: earlier.state.get(name, each) if earlier else each for name, each in untrained.items()},
        **RECOMMENDER.start(reduced=context.settings.stgan),
        **DISCOVERY.start(reduced=context.settings.stgan),
    }


def with_first_bases(context: Context, state: State, seed: int) -> State:
    for optimiser, synthetic in _synthetic_examples(context, state).items():
        state = optimiser.with_basis(state, synthetic, seed)
    return state


@dataclass(frozen=True)
class _Sampling:
    place_index: PlaceIndex
    targets: int
    """How many of each user's check-ins to learn from."""

    @classmethod
    def of(cls, context: Context, state: State) -> "_Sampling":
        places, popularity = places_of(context.public), state[POPULARITY].numpy()
        table = statistics.discounted(
            state[COUNTS][len(places) :].numpy(), float(state[DEVIATION]), popularity, places
        )
        counts = statistics.PlaceCounts.of(np.concatenate([popularity, table]), places)
        profiles = place_profiles.Profiles.of(*place_profiles.released(state), popularity)
        targets = min(max(TOTAL_TARGETS // max(int(state[UNITS]), 1), MIN_TARGETS), MAX_TARGETS)
        return cls(PlaceIndex(places, counts, profiles), targets)

    def inputs(self, found: Examples, weight: Tensor) -> Inputs:
        inputs = found.tensors() | {"prior": prior_logits(found), "sample_weight": weight}
        length = bucket_length(len(found), self.targets)
        return {name: padded(tensor.numpy(), length) for name, tensor in inputs.items()}


class _ScorerStage(Stage[_Sampling]):
    optimiser: ClassVar[NaturalGradient]
    steps_per_basis: ClassVar[int]

    def prepare(self, context: Context, state: State) -> _Sampling:
        return _Sampling.of(context, state)

    def sample_rate(self, context: Context, state: State) -> float:
        return state_keys.sample_rate(state)

    def query(self, context: Context, state: State) -> Gradient:
        scorer = self.optimiser.scorer

        def loss(projection: BasisProjection, batch: Batch) -> Tensor:
            targets = Examples(**{field.name: batch[field.name] for field in fields(Examples)})
            logits = batch["prior"] + scorer(projection(len(batch)), targets)
            return (cross_entropy(logits, targets.label) * batch["sample_weight"]).sum(1)

        projection = BasisProjection(state[self.optimiser.weights], state[self.optimiser.basis])
        return Gradient(projection, loss, max_loss=6.0, hooks=True)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        optimiser = self.optimiser
        weights, teacher, average = optimiser.weights, optimiser.key("teacher"), optimiser.key("average")
        if step.position == 0:
            state = {**state, teacher: state[weights]}
        if total is not None:
            state = optimiser.step(state, self._direction(state, total), step.progress)
        synthetic = _synthetic_examples(context, state).get(optimiser)
        if synthetic is not None and step.ends_round and context.settings.gkd:
            tuned, loss = gkd.distil(optimiser, state, state[teacher], synthetic, step.progress)
            state = {**state, weights: tuned, f"{stage.METRIC}gkd_loss": loss}
        # Polyak averaging over the second half removes most of the noise in any one step's weights.
        new_share = 1 / max(step.in_stage - self.total_steps // 2 + 1, 1)
        state = {**state, average: state.get(average, state[weights]).lerp(state[weights], new_share)}
        if step.ends_stage:
            return {**state, weights: state[average]}
        if synthetic is None or (step.in_stage + 1) % self.steps_per_basis:
            return state
        return optimiser.with_basis(state, synthetic, step.index)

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


class Discovery(_ScorerStage):
    """The shared network for new places, on users' first visits."""

    optimiser, steps_per_basis = DISCOVERY, 1

    def prepare(self, context: Context, state: State) -> _Sampling:
        """Its gradient is limited by the number of first visits, however many users there are."""
        return replace(_Sampling.of(context, state), targets=MAX_TARGETS)

    @staticmethod
    def encode(sampling: _Sampling, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        found = examples.discoveries_of_unit(
            unit.rows, sampling.place_index, sampling.targets, rng, counted=True
        )
        if found is None:
            return None
        # Every user's gradient then has about the same norm, so that the clip wastes little of any.
        return sampling.inputs(found, found.context.new_full([len(found)], len(found) ** -0.5))


class Recommender(_ScorerStage):
    """The shared scorer of known and new places together."""

    optimiser, steps_per_basis = RECOMMENDER, 4

    @staticmethod
    def encode(sampling: _Sampling, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        found = examples.of_unit(unit.rows, sampling.place_index, sampling.targets, rng)
        if found is None:
            return None
        # A target with a short history is less informative, so it weighs less in the user's loss.
        weight = found.context[:, CONTEXT_FEATURES.index("log_history_length")].add(0.7).sigmoid()
        return sampling.inputs(found, weight / weight.sum())


_Synthetic = dict[NaturalGradient, Examples]
# The coordinator's cache of each job's synthetic examples. The `FAKES` tensor identifies their generator.
_sampled: WeakKeyDictionary[Context, tuple[Tensor, _Synthetic]] = WeakKeyDictionary()


def _synthetic_examples(context: Context, state: State) -> _Synthetic:
    """The global synthetic data. The generator no longer changes, so they are sampled once."""
    if not context.settings.stgan:
        return {}
    if context not in _sampled or _sampled[context][0] is not state[training.FAKES]:
        _sampled[context] = state[training.FAKES], synthetic_examples(context, state)
    return _sampled[context][1]


def synthetic_examples(context: Context, state: State) -> _Synthetic:
    """For each scorer that the generator's users give any."""
    sampling, rng = _Sampling.of(context, state), np.random.default_rng(context.seed)
    users = min(round(SYNTHETIC_CHECK_INS / homes.mean_length(state)), MAX_SYNTHETIC_USERS)
    units, found = sample_units(state, context.public, users, context.seed), {}
    for optimiser, of_unit in (RECOMMENDER, examples.of_unit), (DISCOVERY, examples.discoveries_of_unit):
        parts = (of_unit(unit.rows, sampling.place_index, 2 * sampling.targets, rng) for unit in units)
        if (joined := examples.joined(list(filter(None, parts)))) is not None:
            found[optimiser] = joined
    return found
