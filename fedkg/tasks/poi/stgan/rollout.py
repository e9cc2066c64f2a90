"""Autoregressive sampling from a generator. All users take their n-th step in one batch."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fedkg.task.optimisers import with_weights
from fedkg.task.stage import State
from fedkg.task.units import Unit
from fedkg.tasks.poi.common import place_profiles
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.place_profiles import Profiles
from fedkg.tasks.poi.stgan import flows, generator, homes, trajectories
from fedkg.tasks.poi.stgan.spatial_index import NeighbourSampler, spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import DAY, MAX_LENGTH, Trajectories, distance, scaled_distance

FIRST_DAY = 19_723
"""Monday 1 January 2024. The generator knows no dates, so histories start in the four weeks from here."""
_USERS_AT_ONCE = 2_048
_CANDIDATES = 30
_TOLERANCE = 0.12
"""Of the snap to a place, in scaled distance: about a quarter of the distance. Tuned, like the penalties."""
_CATEGORY_PENALTY = 4.0
_VISITED_PENALTY = 1_000.0


class Biases(NamedTuple):
    """What `calibration` adds to the generator's logits."""

    moves: Array
    """From region to region."""
    hours: Array
    """By the hour of the week at which a gap would end."""
    category_hours: Array
    """For a new place, by the hour of the day and its category."""
    first_hours: Array
    """Not a bias: the distribution of a history's first hour of the week."""
    attraction: Array
    """Multiplies each place's popularity as a destination."""
    profiles: Profiles
    """A new place is likelier the more its profile suits the move."""

    @classmethod
    def none(cls, catalog: Catalog) -> Self:
        daytime = np.tile(np.isin(np.arange(24), range(8, 21)), 7)
        moves, category_hours = (
            np.zeros((flows.REGIONS, flows.REGIONS)),
            np.zeros((24, len(catalog.categories) + 1)),
        )
        return cls(
            moves,
            np.zeros(flows.WEEK),
            category_hours,
            daytime / daytime.sum(),
            np.ones(len(catalog)),
            Profiles.none(),
        )


class _Rollout:
    def __init__(self, state: State, catalog: Catalog, biases: Biases, rng: np.random.Generator) -> None:
        self.biases = biases
        self.model = with_weights(generator.Generator(), state, generator.NAME)
        self.index = spatial_index_of(catalog)
        self.popularity = homes.popularity_in(state, len(catalog))
        self.neighbours = NeighbourSampler(self.index, self.popularity * biases.attraction)
        self.rng = rng

    def arrive(self, paths: Trajectories, rows: Array, place: Array, time: Array) -> None:
        paths.place[rows], paths.time[rows] = place, time
        paths.point[:, rows] = self.index.point[:, place]
        paths.category[rows] = self.index.category[place]
        paths.angle[rows] = trajectories.sun_angle(time, self.index.longitude[place])

    def step(self, paths: Trajectories, rows: Array) -> None:
        context, each = paths.context(rows), np.arange(len(rows))
        candidates = generator.candidate_gaps(len(rows), self.rng)
        clock = torch.from_numpy(generator.clock_features(paths.angle[rows - 1], candidates))
        longitude = self.index.longitude[paths.place[rows - 1]]
        hours = flows.hour_of_week(paths.time[rows - 1, None] + candidates, longitude[:, None])
        chosen = self.categorical(
            self.model.gap_logits(torch.from_numpy(context), clock), self.biases.hours[hours]
        )
        gaps, hour = candidates[each, chosen], hours[each, chosen]
        time = paths.time[rows - 1] + gaps.astype(np.int64)
        timed = torch.from_numpy(generator.with_gap(context, gaps))

        earlier = paths.earlier(rows)[0]
        visited = paths.place[earlier]
        returns = self.bernoulli(self.model.return_logit(timed))
        visit = place_profiles.context_of(hour + 0.5, gaps / 3600, paths.position[rows])
        place = np.empty(len(rows), np.int32)
        options = paths.return_features(rows[returns], earlier[returns], time[returns])
        logits = self.model.earlier_logits(timed[returns], torch.from_numpy(options))
        place[returns] = visited[
            each[returns], self.categorical(logits, self.move_bias(visited[returns, 0], visited[returns]))
        ]
        place[~returns] = self.explore(timed[~returns], visited[~returns], hour[~returns], visit[~returns])

        self.arrive(paths, rows, place, time)
        paths.visits[rows] = (visited == place[:, None]).sum(1)
        paths.record_moves(rows)
        paths.move_sum[:, rows] = paths.move_sum[:, rows - 1] + paths.move[:, rows]

    def move_bias(self, last: Array, places: Array) -> Array:
        bias: Array = self.biases.moves[
            flows.region_of(self.index, last)[:, None], flows.region_of(self.index, places)
        ]
        return bias

    def explore(self, timed: Tensor, visited: Array, hour: Array, context: Array) -> Array:
        """Emit a displacement and perhaps a category, and snap them to an unvisited place that fits."""
        each, last = np.arange(len(visited)), visited[:, 0]
        anchor = visited[each, self.rng.integers(visited.shape[1], size=len(each))]
        places, penalty = self.candidates(timed, last, anchor)
        points = self.index.point.take(places, 1)
        step, away = (scaled_distance(distance(points, self.index.point[:, p, None])) for p in (last, anchor))
        bins = self.categorical(self.model.distance(timed))
        wanted = scaled_distance(generator.draw_within(generator.DISTANCE_EDGES, bins, self.rng))
        penalty += np.abs(step - wanted[:, None]) / _TOLERANCE
        penalty += _VISITED_PENALTY * (places.astype(np.int32)[:, :, None] == visited[:, None, :]).any(2)
        bias = (
            self.move_bias(last, places)
            + self.biases.category_hours[hour[:, None] % 24, self.index.category[places]]
            + self.suitability(places, context)
        )
        return places[
            each, self.categorical(self.model.direction_logits(timed, torch.from_numpy(away)), bias - penalty)
        ]

    def suitability(self, places: Array, context: Array) -> Array:
        profiles = self.biases.profiles
        means = place_profiles.mean_contexts(profiles.at(places))
        return place_profiles.log_lifts((context - profiles.centre)[:, None], means, slice(None))[:, 0]

    def candidates(self, timed: Tensor, last: Array, anchor: Array) -> tuple[Array, Array]:
        """Places around the last one, and a penalty for lacking the anchor's category if it was emitted."""
        places = self.neighbours.around(last, None, _CANDIDATES, self.rng)
        if not len(self.index.category_share):
            return places, np.zeros(places.shape)
        categories = self.index.category
        alike = self.neighbours.around(last, categories[anchor], _CANDIDATES // 3, self.rng)
        keeps_category = self.bernoulli(self.model.category_logit(timed))
        places[keeps_category, 1::3] = alike[keeps_category]
        unlike = categories[places] != categories[anchor, None]
        return places, _CATEGORY_PENALTY * (unlike & keeps_category[:, None])

    def categorical(self, logits: Tensor, bias: Array | float = 0.0) -> Array:
        cumulative = (logits + torch.as_tensor(bias, dtype=logits.dtype)).softmax(-1).cumsum(-1).numpy()
        chosen: Array = (cumulative[:, :-1] < self.rng.random((len(cumulative), 1), np.float32)).sum(1)
        return chosen

    def bernoulli(self, logit: Tensor) -> Array:
        return self.rng.logistic(size=len(logit)) < logit.numpy()


@torch.inference_mode()
def sample_trajectories(
    state: State,
    catalog: Catalog,
    users: int,
    rng: np.random.Generator,
    max_length: int = MAX_LENGTH,
    biases: Biases | None = None,
) -> Trajectories:
    """The first `max_length` check-ins of synthetic users at the catalogue's places, longest first."""
    rollout = _Rollout(state, catalog, biases or Biases.none(catalog), rng)
    home, lengths = homes.draw(state, rollout.index, rollout.popularity, users, rng)
    paths = Trajectories.blank(lengths, max_length)
    first = np.flatnonzero(paths.position == 0)
    hours = rng.choice(flows.WEEK, users, p=rollout.biases.first_hours) + rng.random(users)
    days = FIRST_DAY + 7 * rng.integers(4, size=users) + hours / 24
    rollout.arrive(paths, first, home, (days * DAY - 240 * catalog.longitude[home]).astype(np.int64))
    for position in range(1, min(lengths.max(initial=0), max_length)):
        rows = first[lengths > position] + position
        for begin in range(0, len(rows), _USERS_AT_ONCE):
            rollout.step(paths, rows[begin : begin + _USERS_AT_ONCE])
    return paths


def sample_units(state: State, catalog: Catalog, users: int, seed: int) -> list[Unit]:
    """Synthetic users in the form in which the shared track reads real ones."""
    paths = sample_trajectories(state, catalog, users, np.random.default_rng(seed))
    units = []
    for number, first in enumerate(np.flatnonzero(paths.position == 0)):
        rows = slice(first, first + paths.length[first])
        place = paths.place[rows]
        _, first_visit, inverse = np.unique(place, return_index=True, return_inverse=True)
        columns = {
            "time": paths.time[rows],
            "utc_offset": np.full(len(place), np.nan, np.float32),
            "latitude": catalog.latitude[place],
            "longitude": catalog.longitude[place],
            "place": place,
            "own_place": first_visit.argsort().argsort()[inverse].astype(np.int32),
        }
        units.append(Unit(f"synthetic-{number + 1}", columns))
    return units
