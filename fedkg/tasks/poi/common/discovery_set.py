"""Candidates and features for discovery: ranking only the places that are new to the user.

People go further for a new place than the gravity model expects, and more often to a popular one. So the
pool is wider, and a log-linear first stage corrects the proposal. The features' tables are at the end.
"""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from fedkg.tasks.poi.common import place_profiles
from fedkg.tasks.poi.common.candidate_pool import ONE_VISITOR, CandidatePool, Reach, normalised, squared_km
from fedkg.tasks.poi.common.candidate_sampling import largest, of_rows, priority_sample
from fedkg.tasks.poi.common.candidate_set import CANDIDATE_FEATURES, CandidateSet, Choice
from fedkg.tasks.poi.common.history import Array, along
from fedkg.tasks.poi.common.place_profiles import EXPERIENCE, HOUR, SOON, WEEKEND, soon
from fedkg.tasks.poi.common.user_features import F32, evaluate, near

# All of these are tuned.
REACH = Reach(nearest=24, popular=128)
SHARED_REACH = Reach(nearest=12, popular=128)
"""The shared track may cache no place's neighbours, so it looks up fewer."""
RANKED = 160
SAMPLED = 24
TRAINED_ON = 384
"""A check-in further down the first stage makes no example: its own visit may be why it was retrieved."""
FIRST_STAGE = {"log_gravity": -0.6, "log_popularity": 0.65, "log_km": -0.1, "log_km_soon_after": -1.2}
"""The weights of the features that correct the gravity model's logits."""


def _first_stage(pool: CandidatePool, rows: Array, gravity: Array) -> Array:
    """The odds of the pool's places, by `FIRST_STAGE`. [rows, pool]"""
    log_km = _log_km(np.sqrt(of_rows(squared_km(pool.origin, pool.position), rows)))
    slope = FIRST_STAGE["log_km"] + FIRST_STAGE["log_km_soon_after"] * soon(pool.user.gap.take(rows)[:, None])
    attraction = FIRST_STAGE["log_popularity"] * np.log(pool.popularity + ONE_VISITOR)
    logits = (1 + FIRST_STAGE["log_gravity"]) * np.log(gravity + 1e-30) + slope * log_km
    odds: Array = np.exp(logits + attraction[rows // pool.user.gap.shape[1]]) * (gravity > 0)
    return odds


def top_discoveries(pool: CandidatePool, rows: Array, allowed: Array | None) -> Choice:
    gravity = of_rows(pool.proposal if allowed is None else pool.proposal * allowed, rows)
    top = largest(_first_stage(pool, rows, gravity), RANKED)
    return Choice(rows, top[:, :0], top, along(gravity, top))


def sampled_discoveries(
    pool: CandidatePool, rows: Array, visited: Array, rng: np.random.Generator
) -> tuple[Choice, Array]:
    """A sampled softmax whose first candidate is the `visited` column, and which rows make an example.

    A column of -1 is a place that was not retrieved.
    """
    gravity = of_rows(pool.proposal, rows)
    odds = _first_stage(pool, rows, gravity)
    if odds.shape[1] > TRAINED_ON:
        odds *= odds >= np.partition(odds, -TRAINED_ON)[:, -TRAINED_ON, None]
    usable = (visited >= 0) & (along(odds, np.maximum(visited, 0)[:, None])[:, 0] > 0)
    drawn, weight = priority_sample(normalised(odds[usable]), visited[usable], SAMPLED, rng)
    return Choice(rows[usable], drawn[:, :0], drawn, along(gravity[usable], drawn) * weight), usable


class DiscoverySet(CandidateSet):
    """New candidates only, whose features end with `DISCOVERY_FEATURES`. Arrays are [queries, candidates]."""

    def of_query(self, values: Array) -> Array:
        """From [users, queries] to a column."""
        column: Array = values.take(self.choice.rows)[:, None].astype(F32)
        return column

    @cached_property
    def km(self) -> Array:
        km: Array = self.km_away.take(self.cells)
        return km

    @cached_property
    def log_km(self) -> Array:
        return _log_km(self.km)

    @cached_property
    def gap(self) -> Array:
        return self.of_query(self.user.gap)

    @cached_property
    def log_popularity(self) -> Array:
        logs: Array = np.log(self.popularity + ONE_VISITOR).take(self.slots)
        return logs

    def log_gravity(self) -> Array:
        gravity = self.pool.proposal.take(
            self.choice.rows[:, None] * self.pool.place.shape[1] + self.choice.new
        )
        logs: Array = np.log(gravity + 1e-9) + 6
        return logs

    def places_nearby(self, scale: str) -> Array:
        """How many of the user's places are around the candidate, however often each was visited."""
        count: Array = (self.user.known.astype(F32) @ self.proximity[scale]).take(self.cells)
        return count

    def visits_nearby_today(self) -> Array:
        history, hours = self.history, self.queries.hours
        age = (hours[..., None] - history.hours[:, None]).astype(F32)
        recent = (np.arange(age.shape[2]) < self.queries.cut[..., None]) * near(age, 24)
        visits: Array = (recent @ self.user.one_hot @ self.proximity["street"]).take(self.cells)
        return visits

    def usual_popularity(self) -> Array:
        """The mean log popularity of the user's places, shrunk towards 0."""
        logs = np.log(self.popularity[:, : self.known, None] + ONE_VISITOR)
        return self.of_query((self.user.known.astype(F32) @ logs)[..., 0] / (self.user.known.sum(2) + 2))

    def usual_move(self) -> Array:
        """The mean log distance of the user's moves, shrunk towards 0."""
        history, cut = self.history, self.queries.cut
        pairs = history.visit * self.place.shape[1] + np.maximum(self.user.previous, 0)
        logs = np.log(np.sqrt(along(self.squared_km.reshape(len(pairs), -1), pairs)) + 0.1)
        return self.of_query((along(np.cumsum(logs, axis=1), cut - 1) - logs[:, :1]) / (cut + 2))

    def km_from_own_places(self) -> Array:
        return self.of_query((self.visit_share * self.km_away[..., : self.known]).sum(2))

    def popularity_around(self, grid: int) -> Array:
        """Of the other places in the candidate's cell of one of `Places.grids`, without the user's visits."""
        cell = self.place_index.places.grids[grid]
        around = self.place_index.cell_popularity[grid][cell[self.place]] - self.popularity
        if self.pool.own is not None:
            around -= self.pool.own.places.regrouped(cell).at(cell[self.place])
        popularity: Array = np.maximum(around, 0).take(self.slots)
        return popularity

    def profile_rows(self) -> Array:
        return self.released_profiles

    def mean_context(self) -> Array:
        return self.place_index.profiles.centre

    @cached_property
    def place_contexts(self) -> Array:
        """[users, slots, CONTEXT]"""
        return place_profiles.mean_contexts(self.profile_rows())

    def profile_lift(self, columns: slice) -> Array:
        context = self.query_context - self.mean_context()
        lifts: Array = place_profiles.log_lifts(context, self.place_contexts, columns).take(self.cells)
        return 2 * lifts

    def candidate_features(self) -> list[Array]:
        return [*super().candidate_features(), evaluate(DISCOVERY_FEATURES, self)]


def _log_km(km: Array) -> Array:
    logs: Array = np.log(km + 0.03)
    return logs


# Products are explicit, because a small silo has too few examples for a network to find them.
DISCOVERY_FEATURES: Mapping[str, Callable[[DiscoverySet], Array]] = {
    "log_gravity": lambda c: c.log_gravity(),
    "log_km": lambda c: c.log_km,
    "same_building": lambda c: 2 * near(c.km, 0.025),
    "log_km_soon_after": lambda c: soon(c.gap) * c.log_km,
    "log_km_same_day": lambda c: soon(c.gap / 12) * c.log_km / 2,
    "next_door_soon_after": lambda c: 3 * soon(c.gap) * near(c.km, 0.2),
    "log_km_by_usual_move": lambda c: c.usual_move() * c.log_km / 2,
    "places_in_block": lambda c: np.log1p(3 * c.places_nearby("block")),
    "places_in_street": lambda c: np.log1p(2 * c.places_nearby("street")),
    "visits_in_street_today": lambda c: np.log1p(4 * c.visits_nearby_today()),
    "popularity_by_usual": lambda c: (c.usual_popularity() - 0.7) * c.log_popularity / 2,
    "popularity_when_away": lambda c: np.log1p(c.km_from_own_places() / 30) * c.log_popularity / 2,
    # Competing destinations: among many popular places, each gets less of the visits to the area.
    "block_popularity": lambda c: np.log(c.popularity_around(0) + 0.5) / 2,
    "district_popularity": lambda c: np.log(c.popularity_around(1) + 0.5) / 2 - 1,
    # How much the query resembles the place's first visits.
    "suits_the_hour": lambda c: c.profile_lift(HOUR),
    "suits_the_day": lambda c: c.profile_lift(WEEKEND),
    "suits_the_gap": lambda c: c.profile_lift(SOON),
    "suits_the_history_length": lambda c: c.profile_lift(EXPERIENCE),
    # Popularity counts a user with a long history for less, and this lets a network undo that.
    "visitors_history_length": lambda c: 2 * c.place_contexts[..., EXPERIENCE.start].take(c.slots),
}
FEATURES = (*CANDIDATE_FEATURES, *DISCOVERY_FEATURES)
# The tuned linear model from which the discovery networks start.
PRIOR = {
    "log_gravity": -0.7,
    "log_km": -0.1,
    "log_km_soon_after": -1.1,
    "log_km_by_usual_move": 0.15,
    "same_building": -0.3,
    "log_popularity": 0.45,
    "rarely_visited": 0.5,
    "popularity_by_usual": 0.25,
    "block_popularity": -0.25,
    "district_popularity": -0.35,
    "category_preference": 0.25,
    "category_at_this_hour": 0.35,
    "district_at_this_hour": 0.4,
    "places_in_block": 0.3,
    "places_in_street": 0.2,
    "visits_in_street_today": 0.15,
    "suits_the_hour": 0.3,
    "suits_the_day": 0.35,
    "suits_the_gap": 0.35,
    "suits_the_history_length": 0.3,
}
