"""The stages of a next-place job: places' counts and profiles, ST-GAN, then the two shared scorers."""

from dataclasses import replace

import numpy as np
import torch

from fedkg.task.context import Context
from fedkg.task.earlier import Earlier
from fedkg.task.stage import Inputs, Stage, State, Statistic, Step, Total
from fedkg.task.units import Unit
from fedkg.tasks.poi.common import place_profiles, statistics
from fedkg.tasks.poi.common.history import Array, History
from fedkg.tasks.poi.common.places import Places, places_of
from fedkg.tasks.poi.common.running_mean import running_mean
from fedkg.tasks.poi.common.state_keys import (
    COUNTS,
    DEVIATION,
    POPULARITY,
    PROFILES,
    PROFILES_DEVIATION,
    UNITS,
)
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.shared import counts, profiles, scorer_stages
from fedkg.tasks.poi.shared.scorer_stages import Discovery, Recommender
from fedkg.tasks.poi.stgan import flows, homes, training

_MAX_COUNT = 1e10
STATE_BOUNDS = {
    COUNTS: (-_MAX_COUNT, _MAX_COUNT),
    UNITS: (-_MAX_COUNT, _MAX_COUNT),
    POPULARITY: (0.0, _MAX_COUNT),
    DEVIATION: (0.0, _MAX_COUNT),
    PROFILES: (-_MAX_COUNT, _MAX_COUNT),
    PROFILES_DEVIATION: (0.0, _MAX_COUNT),
    flows.VALUES: (-_MAX_COUNT, _MAX_COUNT),
    flows.DEVIATION: (0.0, _MAX_COUNT),
    homes.CELL_SHARES: (0.0, 1.0),
    homes.LENGTH_SHARES: (0.0, 1.0),
}


def stages(settings: PlaceSettings) -> list[Stage]:
    """The budget's split is tuned."""
    return [
        Counts(name="statistics", rounds=1, steps=8, weight=0.36),
        Profiles(name="profiles", rounds=1, steps=4, weight=0.16),
        *(training.stages(settings.rounds, 0.08, last=_AdversarialThenBases) if settings.stgan else ()),
        Discovery(name="discovery", rounds=settings.rounds, steps=2, weight=0.12),
        Recommender(
            name="recommender",
            rounds=settings.rounds,
            steps=settings.steps,
            weight=0.28,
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
        **scorer_stages.initial_state(context, earlier),
        POPULARITY: torch.zeros(len(places)),
        COUNTS: torch.zeros(statistics.size(places)),
        DEVIATION: torch.tensor(0.0),
        UNITS: torch.tensor(0.0),
        PROFILES: torch.zeros(place_profiles.SIZE),
        PROFILES_DEVIATION: torch.tensor(0.0),
        **(counts.carried_over(earlier, context.public) if earlier else {}),
        **(profiles.carried_over(earlier, context.public) if earlier else {}),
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


class Profiles(Stage[tuple[Places, Array]]):
    """The profiles of the places that the counts show are popular. Every step releases the same sum again."""

    def prepare(self, context: Context, state: State) -> tuple[Places, Array]:
        return places_of(context.public), place_profiles.popular_places(state)

    @staticmethod
    def encode(prepared: tuple[Places, Array], unit: Unit, rng: np.random.Generator) -> Inputs | None:
        places, popular = prepared
        row, values, _ = place_profiles.contribution(History.of_one(unit.rows, places), popular)
        index = row[:, None] * place_profiles.COLUMNS + np.arange(place_profiles.COLUMNS)
        return {"index": index.ravel(), "value": values.ravel().astype(np.float32)} if len(row) else None

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(place_profiles.SIZE)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        state = state if total is None else running_mean(state, total, PROFILES, PROFILES_DEVIATION)
        return profiles.pooled_with_earlier(state) if step.ends_stage else state


class _AdversarialThenBases(training.Adversarial):
    """ST-GAN's last stage. The finished generator gives the scorers their first natural gradient bases."""

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        state = super().apply_update(context, step, state, total)
        return scorer_stages.with_first_bases(context, state, step.index) if step.ends_stage else state
