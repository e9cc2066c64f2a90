"""Collaborative features: what a silo's other users did. The scored user is always left out.

They read the whole silo, so only the personal scorer has them. Their tables are at the end.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedkg.tasks.poi.common.candidate_set import CandidateSet, PlaceIndex
from fedkg.tasks.poi.common.history import Array, History, Queries
from fedkg.tasks.poi.common.statistics import COLUMNS, TRIED, contribution, lifts, visit_patterns
from fedkg.tasks.poi.common.user_features import F32, evaluate

# A query reads at most this many visitors of one place, and moves from it.
MAX_VISITORS = 32
MAX_MOVES = 256
_NONE = np.zeros(0, np.int32)
_NO_ROWS = (_NONE, _NONE, np.zeros((0, COLUMNS), F32), _NONE, _NONE, _NONE, np.zeros(0, F32))


@dataclass(frozen=True)
class InvertedIndex:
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
    """Two tables as columns: visits (`user` to `pattern`), and moves (`mover` to `move_weight`).

    A visit is a user and a distinct place. A move is a transition between consecutive check-ins, stored once
    in each direction.
    """

    user: Array
    place: Array
    pattern: Array
    mover: Array
    origin: Array
    destination: Array
    move_weight: Array

    @classmethod
    def of(cls, histories: Iterable[History]) -> Self:
        rows = [(*_visits(user, history), *_moves(user, history)) for user, history in enumerate(histories)]
        return cls(*(np.concatenate(column) for column in zip(_NO_ROWS, *rows, strict=True)))

    def of_users(self, kept: Array) -> "Visits":
        """The rows of the users for whom `kept` is true, who are numbered afresh."""
        number, visit, move = _renumbered(kept), kept[self.user], kept[self.mover]
        visits = number[self.user[visit]], self.place[visit], self.pattern[visit]
        moves = number[self.mover[move]], self.origin[move], self.destination[move], self.move_weight[move]
        return Visits(*visits, *moves)

    def with_places(self, kept: Array) -> Self:
        """The same rows, once only the places for which `kept` is true have numbers."""
        number = _renumbered(kept)
        return replace(
            self, place=number[self.place], origin=number[self.origin], destination=number[self.destination]
        )


def _renumbered(kept: Array) -> Array:
    return np.cumsum(kept, dtype=np.int32) - 1


def _visits(user: int, history: History) -> tuple[Array, ...]:
    place = history.place.astype(np.int32)
    return np.full_like(place, user), place, visit_patterns(history)


def _moves(user: int, history: History) -> tuple[Array, ...]:
    known = len(history.place)
    before, after = history.visit[:-1], history.visit[1:]
    move_weight = 0.1 + 1 / (1 + np.square(np.diff(history.hours) / 6))
    both_ways = np.concatenate([before * known + after, after * known + before])
    pair, which = np.unique(both_ways, return_inverse=True)
    weight = np.sqrt(np.bincount(which, np.concatenate([move_weight, move_weight / 2]))).astype(F32)
    origin, destination = history.place[np.stack(np.divmod(pair, known))].astype(np.int32)
    return np.full(len(pair), user, np.int32), origin, destination, weight


class VisitIndex:
    """Visits, indexed by user and by place. The user -1 is someone whom it does not hold."""

    def __init__(self, visits: Visits, places: int) -> None:
        self.visits, self.places = visits, places
        self.by_user = InvertedIndex.of(visits.user, int(visits.user.max(initial=0)) + 1)
        self.by_place = InvertedIndex.of(visits.place, places, MAX_VISITORS)
        self.by_origin = InvertedIndex.of(visits.origin, places, MAX_MOVES)
        self.patterns = np.zeros((places + 1, COLUMNS), F32)
        np.add.at(self.patterns, visits.place, visits.pattern)
        self.user_norm = np.bincount(visits.user).astype(F32) ** 0.25

    def of_user(self, user: int) -> tuple[Array, Array]:
        """The user's places, and their `visit_patterns`."""
        rows = self.by_user.find(np.array([user]))[1]
        return self.visits.place[rows], self.visits.pattern[rows]


class CollaborativeSet(CandidateSet):
    """A candidate set whose features end with the collaborative ones."""

    def __init__(
        self,
        index: VisitIndex,
        user: int,
        history: History,
        queries: Queries,
        place_index: PlaceIndex,
        here: Array | None,
        also: Array | None,
    ) -> None:
        place, own = index.of_user(user)
        counted = contribution(place, own, place_index.places)
        super().__init__(history, queries, place_index, own=counted, here=here, also=also)
        self._index, self._user_number = index, user
        # A known place may be in the pool too, so each distinct candidate gets one column, its slot.
        # All other places map to slot 0.
        distinct, slot = np.unique(self.place, return_inverse=True)
        self._slot, self._slots = slot + 1, len(distinct) + 1
        self._slot_of = np.zeros(index.places + 1, np.int32)
        self._slot_of[distinct] = np.arange(1, self._slots)
        patterns = index.patterns[np.concatenate([[-1], distinct])]
        patterns[self._slot_of[place]] -= own
        patterns, average = np.maximum(patterns, 0), self.place_index.counts.average
        self.visitors = 2 * patterns[:, TRIED]
        self.hourly_lift, self.revisit_lift = lifts(patterns, average, 2, self.queries.clock)

    def moves_from_last_place(self) -> Array:
        """First-order transition counts, in which quick moves weigh more. [queries, slots]"""
        visits, known = self._index.visits, self.known
        origin, rows = self._index.by_origin.find(self.history.place)
        weight = visits.move_weight[rows] * (visits.mover[rows] != self._user_number)
        cell = origin * self._slots + self._slot_of[visits.destination[rows]]
        moves = np.bincount(cell, weight, known * self._slots).reshape(known, -1).astype(F32)
        counts: Array = np.take(moves, self.user.last, 0)
        return counts

    @cached_property
    def neighbour_visits(self) -> Array:
        """User-based collaborative filtering, on all known places and on the last 3. [2, queries, slots]"""
        index, history = self._index, self.history
        shared, rows = index.by_place.find(history.place)
        others, other = np.unique(index.visits.user[rows], return_inverse=True)
        overlap = np.zeros((self.known, len(others)), F32)
        overlap[shared, other] = 2 / np.sqrt(self.visitors[self._slot[shared]] + 3)
        overlap *= (others != self._user_number) / index.user_norm[others]
        other, rows = index.by_user.find(others)
        visited = np.zeros((len(others), self._slots), F32)
        visited[other, self._slot_of[index.visits.place[rows]]] = 1
        recent = np.zeros_like(self.visit_share)
        for lag, weight in ((3, 1.0), (2, 1.5), (1, 2.5)):
            recent[np.arange(len(recent)), history.visit[np.maximum(self.queries.cut - lag, 0)]] = weight
        similarity = np.square(np.concatenate([1.4 * self.user.known.astype(F32), recent]) @ overlap)
        visits: Array = (similarity @ visited).reshape(2, len(recent), -1)
        return visits

    @cached_property
    def _collaborative_tables(self) -> tuple[Array, Array]:
        of_query = np.array([feature(self) for feature, _ in NEIGHBOUR_FEATURES.values()], F32)
        return evaluate(VISITOR_FEATURES, self), of_query.reshape(len(of_query), -1)

    def features(self, rows: Array, columns: Array) -> Array:
        """[CANDIDATE_FEATURES + COLLABORATIVE_FEATURES, rows, candidates]"""
        of_place, of_query = self._collaborative_tables
        slots = self._slot[columns]
        neighbours = np.log(of_query.take(rows[:, None] * self._slots + slots, 1)) - _CENTRES
        return np.concatenate([super().features(rows, columns), of_place.take(slots, 1), neighbours])


Feature = Callable[[CollaborativeSet], Array]

# Other users' visits to the place. [slots]
VISITOR_FEATURES: Mapping[str, Feature] = {
    "log_visitors": lambda c: np.log1p(c.visitors) - 1.5,
    "no_visitors": lambda c: 2 * (c.visitors < 0.5) - 0.4,
    "revisit_rate": lambda c: 2 * np.log(c.revisit_lift),
}
# Other users' visits that resemble the query: (x, centre) gives log(x) - centre. [queries, slots]
NEIGHBOUR_FEATURES: Mapping[str, tuple[Feature, float]] = {
    "busy_at_this_hour": (lambda c: np.square(c.hourly_lift), 0.0),
    "moves_from_last_place": (lambda c: 1 + 2 * c.moves_from_last_place(), 0.0),
    "similar_users": (lambda c: 1 + c.neighbour_visits[0], 1.0),
    "recently_similar_users": (lambda c: 1 + c.neighbour_visits[1], 1.0),
}
COLLABORATIVE_FEATURES = (*VISITOR_FEATURES, *NEIGHBOUR_FEATURES)
_CENTRES = np.array([centre for _, centre in NEIGHBOUR_FEATURES.values()], F32)[:, None, None]
