"""Collaborative features: what a silo's other users did. The scored user is always left out.

They read the whole silo, so only the personal scorer has them. Their tables are at the end.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csc_array

from fedkg.tasks.poi.common import place_profiles
from fedkg.tasks.poi.common.candidate_pool import CandidatePool
from fedkg.tasks.poi.common.candidate_set import CandidateSet, Choice
from fedkg.tasks.poi.common.history import Array, History, along
from fedkg.tasks.poi.common.statistics import COLUMNS, TRIED, lifts, summed, visit_patterns
from fedkg.tasks.poi.common.user_features import F32, evaluate

_MOVES_PER_VISITOR = 8
_NONE = np.zeros(0, np.int32)
_NO_VISITS = _NONE, _NONE, np.zeros((0, COLUMNS), F32), _NONE, np.zeros((0, place_profiles.CONTEXT), F32)
_NO_ROWS = (*_NO_VISITS, _NONE, _NONE, _NONE, np.zeros(0, F32))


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
        sizes, rows = self.runs(keys)
        return np.repeat(np.arange(len(keys)), sizes), rows

    def runs(self, keys: Array) -> tuple[Array, Array]:
        """How many rows each key has, and the rows."""
        begin = self.starts[:-1][keys]
        sizes = self.starts[1:][keys] - begin
        at = np.repeat(begin - np.cumsum(sizes) + sizes, sizes)
        at += np.arange(len(at))
        return sizes, self.rows.take(at)


@dataclass(frozen=True)
class Visits:
    """Two tables as columns: visits (`user` to `context`), and moves (`mover` to `move_weight`).

    A visit is a user and a distinct place. A move is a transition between consecutive check-ins, stored once
    in each direction.
    """

    user: Array
    place: Array
    pattern: Array
    first_hour: Array
    """The first whole hour since 1970 after the user's first visit."""
    context: Array
    """Of that visit, as in `place_profiles`."""
    mover: Array
    origin: Array
    destination: Array
    move_weight: Array

    @classmethod
    def of(cls, batches: Iterable[tuple[Array, History]]) -> Self:
        """Each batch has its users' numbers, and their histories."""
        rows = [(*_visits(*batch), *_moves(*batch)) for batch in batches]
        user, place, pattern, hour, context, mover, *moves = (
            np.concatenate(each) for each in zip(_NO_ROWS, *rows, strict=True)
        )
        by_user, by_mover = np.argsort(user, kind="stable"), np.argsort(mover, kind="stable")
        return cls(
            *(each[by_user] for each in (user, place, pattern, hour, context)),
            *(each[by_mover] for each in (mover, *moves)),
        )

    def of_users(self, kept: Array) -> "Visits":
        """The rows of the users for whom `kept` is true, who are numbered afresh."""
        number, visit, move = _renumbered(kept), kept[self.user], kept[self.mover]
        visits = self.place[visit], self.pattern[visit], self.first_hour[visit], self.context[visit]
        moves = number[self.mover[move]], self.origin[move], self.destination[move], self.move_weight[move]
        return Visits(number[self.user[visit]], *visits, *moves)

    def with_places(self, kept: Array) -> Self:
        """The same rows, once only the places for which `kept` is true have numbers."""
        number = _renumbered(kept)
        return replace(
            self, place=number[self.place], origin=number[self.origin], destination=number[self.destination]
        )


def _renumbered(kept: Array) -> Array:
    return np.cumsum(kept, dtype=np.int32) - 1


def _visits(users: Array, history: History) -> tuple[Array, ...]:
    user, place = users[np.nonzero(history.real)[0]], history.place[history.real]
    hour = np.floor(along(history.hours, history.first * history.real)[history.real]) + 1
    pattern, context = visit_patterns(history), place_profiles.first_visit_contexts(history)
    return user.astype(np.int32), place.astype(np.int32), pattern, hour.astype(np.int32), context


def _moves(users: Array, history: History) -> tuple[Array, ...]:
    known = history.place.shape[1]
    user, row = np.nonzero(np.arange(1, history.visit.shape[1]) < history.length[:, None])
    before, after = history.visit[user, row], history.visit[user, row + 1]
    move_weight = 0.1 + 1 / (1 + np.square(np.diff(history.hours)[user, row] / 6))
    both_ways = np.concatenate(
        [(user * known + before) * known + after, (user * known + after) * known + before]
    )
    pair, which = np.unique(both_ways, return_inverse=True)
    weight = np.sqrt(np.bincount(which, np.concatenate([move_weight, move_weight / 2]))).astype(F32)
    user, *ends = np.unravel_index(pair, (len(users), known, known))
    origin, destination = history.place[user, ends].astype(np.int32)
    return users[user].astype(np.int32), origin, destination, weight


class VisitIndex:
    """Visits, indexed by user and by place. The user -1 is someone whom it does not hold."""

    def __init__(self, visits: Visits, places: int, max_visitors: int) -> None:
        self.visits, self.places = visits, places
        self.by_user = InvertedIndex.of(visits.user, int(visits.user.max(initial=0)) + 1)
        self.places_of = InvertedIndex(self.by_user.starts, visits.place[self.by_user.rows].astype(np.intp))
        self.by_place = InvertedIndex.of(visits.place, places, max_visitors)
        self.by_origin = InvertedIndex.of(visits.origin, places, _MOVES_PER_VISITOR * max_visitors)
        self.patterns = summed(visits.place, visits.pattern, places + 1).astype(F32)
        self.user_norm = np.bincount(visits.user).astype(F32) ** 0.25

    def of_users(self, users: Array) -> tuple[Array, Array, Array]:
        """For each place of each user: the position in `users`, the place, and its `visit_patterns`."""
        which, rows = self.by_user.find(users)
        return which, self.visits.place[rows], self.visits.pattern[rows]

    @cached_property
    def mean_context(self) -> Array:
        mean: Array = self.visits.context.sum(0) / max(len(self.visits.context), 1)
        return mean

    def profile_rows(self, rows: Array | slice) -> Array:
        """What each of these visits adds to its place's profile."""
        return np.pad(self.visits.context[rows] - self.mean_context, ((0, 0), (0, 1)), constant_values=1)

    @cached_property
    def profiles(self) -> Array:
        return summed(self.visits.place, self.profile_rows(slice(None)), self.places + 1).astype(F32)

    @cached_property
    def _by_hour(self) -> tuple[Array, Array]:
        hours = self.visits.first_hour
        return np.sort((self.visits.place.astype(np.int64) << 32) + hours), np.sort(hours)

    def first_visits(self, place: Array, hours: Array, spans: Array) -> tuple[Array, Array]:
        """In each span of hours up to each query, and never after it, as a model in use would know them.

        Gives those to each of its places, [spans, queries, places], and the span's share of all first visits.
        """
        keys, all_hours = self._by_hour
        edges = np.floor(hours).astype(np.int64) - np.append(0, spans)[:, None]
        before = np.searchsorted(keys, (place.astype(np.int64) << 32)[..., None] + edges.T[:, None], "right")
        before, all_before = np.moveaxis(before, -1, 0), np.searchsorted(all_hours, edges, "right")
        shares = (all_before[0] - all_before[1:]) / max(len(all_hours), 1)
        return (before[0] - before[1:]).astype(F32), shares.astype(F32)


class CollaborativeSet(CandidateSet):
    """A candidate set whose features end with the collaborative ones."""

    def __init__(self, pool: CandidatePool, choice: Choice, index: VisitIndex, users: Array) -> None:
        """`users` are the numbers that the pool's users have in the index."""
        super().__init__(pool, choice)
        self.index, self._users = index, users
        # Sums go by cell: one for each user's distinct places, since a known place may be in the pool too.
        # Cell 0 takes all other places. A table over the batch's places keeps the look-up small.
        distinct = np.unique(self.place[self.place >= 0])
        self._column_of = np.zeros(index.places + 1, np.int32)
        self._column_of[distinct] = np.arange(1, len(distinct) + 1)
        self._cell_of = np.zeros((len(users), len(distinct) + 1), np.int32)
        self._cell_count = self.place.size + 1
        everyone = np.arange(len(users))[:, None]
        self._cell_of[everyone, self._column_of[self.place]] = np.arange(1, self._cell_count).reshape(
            self.place.shape
        )
        self._cell_of[:, 0] = 0
        self._cell = self._cells_of(everyone, self.place)

        user, self.own_rows = index.by_user.find(users)
        self._own_cells = self._cells_of(user, index.visits.place[self.own_rows])
        patterns = np.maximum(self.without_user(index.patterns, index.visits.pattern[self.own_rows]), 0)
        self.visitors = 2 * patterns[..., TRIED]
        self.hourly_lift, self.revisit_lift = lifts(
            patterns, self.place_index.counts.average, 2, self.queries.clock
        )
        if len(self.place_index.profiles.place):
            context = self.query_context - self.place_index.profiles.centre
            means = place_profiles.mean_contexts(self.released_profiles)
            self.hourly_lift *= np.exp(place_profiles.log_lifts(context, means, place_profiles.HOUR) / 2)

    def without_user(self, sums: Array, own: Array) -> Array:
        """The slots' rows of a table of sums by place, less the user's part. `own` is by `own_rows`."""
        parts = np.zeros((self._cell_count, sums.shape[1]), F32)
        parts[self._own_cells] = own
        others: Array = sums.take(self.place, 0) - parts.take(self._cell, 0)
        return others

    def _cells_of(self, user: Array, place: Array) -> Array:
        cells: Array = self._cell_of.take(user * self._cell_of.shape[1] + self._column_of.take(place))
        return cells

    def moves_from_last_place(self) -> Array:
        """First-order transition counts, in which quick moves weigh more. [queries, candidates]"""
        visits, slots = self.index.visits, self.place.shape[1]
        last = self.history.place[self.owner, self.user.last.take(self.choice.rows)]
        query, rows = self.index.by_origin.find(last)
        user = self.owner[query]
        cell = self._cells_of(user, visits.destination[rows])
        counted = (cell > 0) & (visits.mover[rows] != self._users[user])
        # From a user's cells to a query's. Each query's first stands for cell 0, and stays empty.
        into = (cell - user * slots + query * (slots + 1))[counted]
        moves = np.bincount(into, visits.move_weight[rows][counted], len(last) * (slots + 1))
        return along(
            moves.reshape(len(last), -1), np.maximum(self._candidate_cell - self.owner[:, None] * slots, 0)
        )

    @cached_property
    def _candidate_cell(self) -> Array:
        cell: Array = self._cell.take(self.slots)
        return cell

    @cached_property
    def neighbour_visits(self) -> Array:
        """User-based collaborative filtering, on known places and the last 3. [2, queries, candidates]"""
        index, history, (users, queries) = self.index, self.history, self.user.last.shape
        sizes, rows = index.by_place.runs(history.place.ravel())
        user, other = np.repeat(np.arange(history.place.size) // self.known, sizes), index.visits.user[rows]
        pairs, pair = np.unique(user * len(index.user_norm) + other, return_inverse=True)
        rarity = 2 / np.sqrt(self.visitors[:, : self.known].ravel() + 3)
        overlap = np.repeat(rarity, sizes) * (other != self._users[user]) / index.user_norm[other]

        recent = np.zeros_like(self.visit_share)
        for lag, weight in ((3, 1.0), (2, 1.5), (1, 2.5)):
            place = along(history.visit, np.maximum(self.queries.cut - lag, 0))
            recent.reshape(place.size, -1)[np.arange(place.size), place.ravel()] = weight
        weights = np.hstack([1.4 * self.user.known.astype(F32), recent]).mT.reshape(users * self.known, -1)
        similarity = np.square(_by_columns(overlap, pair, sizes, len(pairs)) @ weights)

        user, other = np.divmod(pairs, max(len(index.user_norm), 1))
        sizes, place = index.places_of.runs(other)
        cell = self._cell_of.take(
            np.repeat(user * self._cell_of.shape[1], sizes) + self._column_of.take(place)
        )
        visits = _by_columns(np.ones(len(cell), F32), cell, sizes, self._cell_count) @ similarity
        visits[0] = 0
        at = self._candidate_cell * (2 * queries) + (self.choice.rows % queries)[:, None]
        return np.array([visits.take(at), visits.take(at + queries)])

    def candidate_features(self) -> list[Array]:
        """`CANDIDATE_FEATURES`, then `COLLABORATIVE_FEATURES`."""
        neighbours = np.array([feature(self) for feature, _ in NEIGHBOUR_FEATURES.values()], F32)
        of_place = self.of_slots(evaluate(VISITOR_FEATURES, self))
        return [*super().candidate_features(), of_place, np.log(neighbours) - _CENTRES]


def _by_columns(values: Array, rows: Array, sizes: Array, height: int) -> csc_array:
    """A sparse matrix whose columns have `sizes` entries each."""
    starts = np.concatenate([[0], np.cumsum(sizes)]).astype(rows.dtype)
    return csc_array((values, rows, starts), (height, len(sizes)))


Feature = Callable[[CollaborativeSet], Array]

# Other users' visits to the place. [users, slots]
VISITOR_FEATURES: Mapping[str, Feature] = {
    "log_visitors": lambda c: np.log1p(c.visitors) - 1.5,
    "no_visitors": lambda c: 2 * (c.visitors < 0.5) - 0.4,
    "revisit_rate": lambda c: 2 * np.log(c.revisit_lift),
}
# Other users' visits that resemble the query: (x, centre) gives log(x) - centre. [queries, candidates]
NEIGHBOUR_FEATURES: Mapping[str, tuple[Feature, float]] = {
    "busy_at_this_hour": (lambda c: np.square(c.hourly_lift.take(c.cells)), 0.0),
    "moves_from_last_place": (lambda c: 1 + 2 * c.moves_from_last_place(), 0.0),
    "similar_users": (lambda c: 1 + c.neighbour_visits[0], 1.0),
    "recently_similar_users": (lambda c: 1 + c.neighbour_visits[1], 1.0),
}
COLLABORATIVE_FEATURES = (*VISITOR_FEATURES, *NEIGHBOUR_FEATURES)
_CENTRES = np.array([centre for _, centre in NEIGHBOUR_FEATURES.values()], F32)[:, None, None]
