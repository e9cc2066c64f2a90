"""Samples histories from a generator: all users take their n-th step together."""

import numpy as np
import torch
from torch import Tensor

from fedkg.task.optimisers import with_weights
from fedkg.task.stage import State
from fedkg.task.units import Unit
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.stgan import generator, homes
from fedkg.tasks.poi.stgan.spatial_index import Array, Neighbourhoods, spatial_index_of
from fedkg.tasks.poi.stgan.trajectories import (
    DAY,
    LONGEST,
    Trajectories,
    distance,
    scaled_distance,
    sun_angle,
)

FIRST_DAY = 19_723
"""1 January 2024. The generator knows no calendar, so synthetic histories start in the weeks from here."""
_USERS_AT_ONCE = 2_048
_CANDIDATES = 30
_TOLERANCE = 0.12
"""Of the snap, in scaled distance: about a quarter of the distance emitted."""
_CATEGORY_PENALTY = 4.0
_VISITED_PENALTY = 1_000.0


class _Walk:
    def __init__(self, state: State, catalog: Catalog, rng: np.random.Generator) -> None:
        self.model = with_weights(generator.Generator(), state, generator.NAME)
        self.atlas = spatial_index_of(catalog)
        self.popularity = homes.popularity_in(state, len(catalog))
        self.near = Neighbourhoods(self.atlas, self.popularity)
        self.rng = rng

    def arrive(self, trails: Trajectories, rows: Array, place: Array, time: Array) -> None:
        trails.place[rows], trails.time[rows] = place, time
        trails.point[:, rows] = self.atlas.point[:, place]
        trails.category[rows] = self.atlas.category[place]
        trails.angle[rows] = sun_angle(time, self.atlas.longitude[place])

    def step(self, trails: Trajectories, rows: Array) -> None:
        context, each = trails.context(rows), np.arange(len(rows))
        candidates = generator.candidate_gaps(len(rows), self.rng)
        rhythm = torch.from_numpy(generator.rhythm_of(trails.angle[rows - 1], candidates))
        gaps = candidates[each, self.pick(self.model.gap_logits(torch.from_numpy(context), rhythm))]
        time = trails.time[rows - 1] + gaps.astype(np.int64)
        timed = torch.from_numpy(generator.with_gap(context, gaps))

        earlier = trails.earlier(rows)[0]
        visited = trails.place[earlier]
        back = self.toss(self.model.return_logit(timed))
        place = np.empty(len(rows), np.int32)
        options = torch.from_numpy(trails.return_options(rows[back], earlier[back], time[back]))
        place[back] = visited[each[back], self.pick(self.model.earlier_logits(timed[back], options))]
        place[~back] = self.explore(timed[~back], visited[~back])

        self.arrive(trails, rows, place, time)
        trails.visits[rows] = (visited == place[:, None]).sum(1)
        trails.note_moves(rows)
        trails.moved[:, rows] = trails.moved[:, rows - 1] + trails.move[:, rows]

    def explore(self, timed: Tensor, visited: Array) -> Array:
        """Emit a displacement and perhaps a category, and snap them to an unvisited place that fits."""
        each, last = np.arange(len(visited)), visited[:, 0]
        anchor = visited[each, self.rng.integers(visited.shape[1], size=len(each))]
        places, misfit = self.candidates(timed, last, anchor)
        points = self.atlas.point.take(places, 1)
        step, away = (scaled_distance(distance(points, self.atlas.point[:, p, None])) for p in (last, anchor))
        bins = self.pick(self.model.distance(timed))
        wanted = scaled_distance(generator.draw_within(generator.DISTANCE_EDGES, bins, self.rng))
        misfit += np.abs(step - wanted[:, None]) / _TOLERANCE
        misfit += _VISITED_PENALTY * (places.astype(np.int32)[:, :, None] == visited[:, None, :]).any(2)
        logits = self.model.direction_logits(timed, torch.from_numpy(away)) - torch.from_numpy(misfit)
        chosen: Array = places[each, self.pick(logits)]
        return chosen

    def candidates(self, timed: Tensor, last: Array, anchor: Array) -> tuple[Array, Array]:
        """Places around the last one, and a penalty for lacking the anchor's category if it was emitted."""
        places = self.near.around(last, None, _CANDIDATES, self.rng)
        if not len(self.atlas.category_share):
            return places, np.zeros(places.shape)
        categories = self.atlas.category
        alike = self.near.around(last, categories[anchor], _CANDIDATES // 3, self.rng)
        insists = self.toss(self.model.taste_logit(timed))
        places[insists, 1::3] = alike[insists]
        unlike = categories[places] != categories[anchor, None]
        return places, _CATEGORY_PENALTY * (unlike & insists[:, None])

    def pick(self, logits: Tensor) -> Array:
        running = logits.softmax(-1).cumsum(-1).numpy()
        chosen: Array = (running[:, :-1] < self.rng.random((len(running), 1), np.float32)).sum(1)
        return chosen

    def toss(self, logit: Tensor) -> Array:
        heads: Array = self.rng.logistic(size=len(logit)) < logit.numpy()
        return heads


@torch.inference_mode()
def sample_trajectories(
    state: State, catalog: Catalog, users: int, rng: np.random.Generator, longest: int = LONGEST
) -> Trajectories:
    """The first `longest` check-ins of synthetic users, longest history first, at the catalogue's places."""
    walk = _Walk(state, catalog, rng)
    home, lengths = homes.draw(state, walk.atlas, walk.popularity, users, rng)
    trails = Trajectories.blank(lengths, longest)
    first = np.flatnonzero(trails.position == 0)
    days = FIRST_DAY + rng.integers(28, size=users) + rng.uniform(8, 21, users) / 24
    walk.arrive(trails, first, home, (days * DAY - 240 * catalog.longitude[home]).astype(np.int64))
    for position in range(1, min(lengths.max(initial=0), longest)):
        rows = first[lengths > position] + position
        for begin in range(0, len(rows), _USERS_AT_ONCE):
            walk.step(trails, rows[begin : begin + _USERS_AT_ONCE])
    return trails


def sample_units(state: State, catalog: Catalog, users: int, seed: int) -> list[Unit]:
    """Synthetic users in the form in which the shared track reads real ones."""
    trails = sample_trajectories(state, catalog, users, np.random.default_rng(seed))
    units = []
    for number, first in enumerate(np.flatnonzero(trails.position == 0)):
        rows = slice(first, first + trails.length[first])
        place = trails.place[rows]
        _, first_visit, inverse = np.unique(place, return_index=True, return_inverse=True)
        columns = {
            "time": trails.time[rows],
            "utc_offset": np.full(len(place), np.nan, np.float32),
            "latitude": catalog.latitude[place],
            "longitude": catalog.longitude[place],
            "place": place,
            "own_place": first_visit.argsort().argsort()[inverse].astype(np.int32),
        }
        units.append(Unit(f"synthetic-{number + 1}", columns))
    return units
