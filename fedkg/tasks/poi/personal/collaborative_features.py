"""What a silo's other users did. It belongs to the personal track, and always leaves the scored user out."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedkg.tasks.poi.common.candidate_set import CandidateSet
from fedkg.tasks.poi.common.history import Array, History
from fedkg.tasks.poi.common.statistics import COLUMNS, TRIED, lifts, manners

F = np.float32
FEATURES = (
    "visitors",
    "unvisited",
    "keeps visitors",
    "busy at this hour",
    "comes next",
    "kindred",
    "kindred now",
)
# A request looks at no more than this many visitors of one place, and moves from it.
VISITORS = 32
MOVES = 256
_NONE = np.zeros(0, np.int32)
_NO_ROWS = (_NONE, _NONE, np.zeros((0, COLUMNS), F), _NONE, _NONE, _NONE, np.zeros(0, F))


@dataclass(frozen=True)
class Lists:
    """Row numbers grouped by a key. The key -1 finds none."""

    starts: Array
    rows: Array

    @classmethod
    def of(cls, keys: Array, count: int, limit: int | None = None) -> Self:
        order = np.argsort(keys, kind="stable")
        sizes = np.bincount(keys, minlength=count + 1)
        if limit is not None:
            order = order[np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes) < limit]
            sizes = np.minimum(sizes, limit)
        return cls(np.concatenate([[0], np.cumsum(sizes)]), order)

    def find(self, keys: Array) -> tuple[Array, Array]:
        """For every row under these keys: its key's position in `keys`, and the row."""
        begin = self.starts[:-1][keys]
        sizes = self.starts[1:][keys] - begin
        which = np.repeat(np.arange(len(keys)), sizes)
        return which, self.rows[np.arange(len(which)) + (begin - np.cumsum(sizes) + sizes)[which]]


@dataclass(frozen=True)
class Visits:
    """One row for each place that a user knows, and one for each direction of a move that they made."""

    user: Array
    place: Array
    manner: Array
    mover: Array
    origin: Array
    destination: Array
    promptness: Array

    @classmethod
    def of(cls, histories: Iterable[History]) -> Self:
        rows = [(*_visits(user, history), *_moves(user, history)) for user, history in enumerate(histories)]
        return cls(*(np.concatenate(column) for column in zip(_NO_ROWS, *rows, strict=True)))


def _visits(user: int, history: History) -> tuple[Array, ...]:
    return np.full(len(history.place), user, np.int32), history.place.astype(np.int32), manners(history)


def _moves(user: int, history: History) -> tuple[Array, ...]:
    known = len(history.place)
    before, after = history.visit[:-1], history.visit[1:]
    promptness = 0.1 + 1 / (1 + np.square(np.diff(history.hours) / 6))
    pair, which = np.unique(
        np.concatenate([before * known + after, after * known + before]), return_inverse=True
    )
    weight = np.sqrt(np.bincount(which, np.concatenate([promptness, promptness / 2]))).astype(F)
    origin, destination = history.place[np.stack(np.divmod(pair, known))].astype(np.int32)
    return np.full(len(pair), user, np.int32), origin, destination, weight


class Crowd:
    """Visits, indexed by user and by place. The user -1 is someone outside the crowd."""

    def __init__(self, visits: Visits, places: int) -> None:
        self.visits, self.places = visits, places
        self.by_user = Lists.of(visits.user, int(visits.user.max(initial=0)) + 1)
        self.by_place = Lists.of(visits.place, places, VISITORS)
        self.by_origin = Lists.of(visits.origin, places, MOVES)
        self.manners = np.zeros((places + 1, COLUMNS), F)
        np.add.at(self.manners, visits.place, visits.manner)
        self.breadth = np.bincount(visits.user).astype(F) ** 0.25

    def of_user(self, user: int) -> tuple[Array, Array]:
        """The user's places, and their manner at each."""
        rows = self.by_user.find(np.array([user]))[1]
        return self.visits.place[rows], self.visits.manner[rows]


class CrowdFeatures:
    """The crowd's view of one scene's candidates."""

    def __init__(self, crowd: Crowd, scene: CandidateSet, user: int) -> None:
        self._crowd, self._scene, self._user = crowd, scene, user
        # A known place may be in the pool too, so each distinct place gets one slot. Slot 0 takes the rest.
        distinct, slot = np.unique(scene.place, return_inverse=True)
        self._slot, self._slots = slot + 1, len(distinct) + 1
        self._slot_of = np.zeros(crowd.places + 1, np.int32)
        self._slot_of[distinct] = np.arange(1, self._slots)
        manner = crowd.manners[np.concatenate([[-1], distinct])]
        place, own = crowd.of_user(user)
        manner[self._slot_of[place]] -= own
        self._manner = np.maximum(manner, 0)
        self._visitors = 2 * self._manner[:, TRIED]

    def _moves(self) -> Array:
        """[known places, slots]"""
        visits, known = self._crowd.visits, self._scene.known
        origin, rows = self._crowd.by_origin.find(self._scene.history.place)
        weight = visits.promptness[rows] * (visits.mover[rows] != self._user)
        cell = origin * self._slots + self._slot_of[visits.destination[rows]]
        return np.bincount(cell, weight, known * self._slots).reshape(known, -1).astype(F)

    def _kindred(self) -> Array:
        """[2, moments, slots]: visits by users who share places with this one, and with their last few."""
        crowd, scene = self._crowd, self._scene
        shared, rows = crowd.by_place.find(scene.history.place)
        others, other = np.unique(crowd.visits.user[rows], return_inverse=True)
        overlap = np.zeros((scene.known, len(others)), F)
        overlap[shared, other] = 2 / np.sqrt(self._visitors[self._slot[shared]] + 3)
        overlap *= (others != self._user) / crowd.breadth[others]
        other, rows = crowd.by_user.find(others)
        haunts = np.zeros((len(others), self._slots), F)
        haunts[other, self._slot_of[crowd.visits.place[rows]]] = 1
        lately = np.zeros_like(scene.spread)
        for back, weight in ((3, 1.0), (2, 1.5), (1, 2.5)):
            lately[np.arange(len(lately)), scene.history.visit[np.maximum(scene.moments.cut - back, 0)]] = (
                weight
            )
        likeness = np.square(np.concatenate([1.4 * scene.habits.known.astype(F), lately]) @ overlap)
        kindred: Array = (likeness @ haunts).reshape(2, len(lately), -1)
        return kindred

    @cached_property
    def _tables(self) -> tuple[Array, Array]:
        scene = self._scene
        hourly, loyalty = lifts(self._manner, scene.world.profile.average, 2, scene.moments.clock)
        of_place = np.array(
            [np.log1p(self._visitors) - 1.5, 2 * (self._visitors < 0.5) - 0.4, 2 * np.log(loyalty)], F
        )
        of_moment = np.concatenate(
            [[np.square(hourly), 1 + 2 * self._moves()[scene.habits.last]], 1 + self._kindred()]
        )
        return of_place, of_moment.reshape(len(of_moment), -1)

    def __call__(self, rows: Array, columns: Array) -> Array:
        """[FEATURES, rows, candidates]"""
        of_place, of_moment = self._tables
        slots = self._slot[columns]
        timed = np.log(of_moment.take(rows[:, None] * self._slots + slots, 1))
        timed[2:] -= 1
        return np.concatenate([of_place.take(slots, 1), timed])
