"""Answers many requests at once: batches them for a ranker, and pads short answers with popular places."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.names import shown
from fedkg.tasks.poi.common.history import Array, History, Queries
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter, search
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.windows import Windows, request_windows, runs

_NO_PLACES = np.zeros(0, np.int32)


@dataclass(frozen=True)
class Questions:
    """Requests whose histories have been found in a table."""

    user_id: Array
    begin: Array
    end: Array
    """Each may read the table's rows from `begin` up to `end`, all of which are before its time."""
    time: Array
    utc_offset: Array
    here: Array
    """Where the user is, as from `position_km`, or NaN. [requests, 3]"""

    @classmethod
    def at_rows(cls, table: CheckIns, rows: Array) -> Self:
        """For the users and times of these check-ins."""
        user = np.searchsorted(table.starts, rows, "right") - 1
        begin, time = table.starts[user], table.time[rows]
        end = ends_before(table, begin, rows, time)
        return cls(
            table.users[user], begin, end, time, table.utc_offset[rows], np.full((len(rows), 3), np.nan)
        )


def ends_before(table: CheckIns, begin: Array, end: Array, time: Array) -> Array:
    """Where each run of rows reaches its `time`, by a binary search in all of them at once."""
    while (open_ := begin < end).any():
        middle = (begin + end) // 2
        earlier = open_ & (table.time.take(middle, mode="clip") < time)
        begin, end = np.where(earlier, middle + 1, begin), np.where(earlier, end, middle)
    return begin


@dataclass(frozen=True)
class RequestBatch:
    """Some windows, each with its requests. Arrays have the window on their first axis."""

    users: Array
    """As from `FeatureStore.numbers_of`."""
    history: History
    queries: Queries
    rows: Array
    """The queries that are not padding, numbered through all windows."""
    here: Array
    excluded: Array | None
    """Places that were visited before the window, if only new ones are wanted. Padded with -1."""


class Ranking(NamedTuple):
    """Each request's places, best first. [requests, k]"""

    place: Array
    """An index into `Places`, or -1 for a place that only the user's history has."""
    own_place: Array
    """As in the user's rows, or -1 for a place that they have not visited."""
    score: Array
    """NaN from where there are no more places."""
    reason: Array


class Ranker(Protocol):
    def rank(self, store: FeatureStore, batch: RequestBatch, k: int, filters: CandidateFilter) -> Ranking:
        """Up to `k` distinct places for each of the batch's rows."""

    def save(self, folder: Path) -> None: ...


def answer(
    store: FeatureStore, ranker: Ranker, table: CheckIns, asked: Questions, k: int, filters: CandidateFilter
) -> Ranking:
    shape = len(asked.time), k
    ranking = Ranking(np.full(shape, -1), np.full(shape, -1), np.full(shape, np.nan), np.empty(shape, object))
    here = asked.here if filters.radius_km is None else _centres(store, table, asked)
    for requests, batch in _batches(store, table, asked, here, filters):
        for whole, part in zip(ranking, ranker.rank(store, batch, k, filters), strict=True):
            whole[requests, : part.shape[1]] = part
    for request in np.flatnonzero(np.isnan(ranking.score[:, -1])):
        rows = store.own_places.rows_at(table, np.arange(asked.begin[request], asked.end[request]))
        _pad(store, Ranking(*(each[request] for each in ranking)), filters, here[request], rows)
    return ranking


def _centres(store: FeatureStore, table: CheckIns, asked: Questions) -> Array:
    """Each request's position, or else that of its last check-in."""
    here = asked.here.copy()
    if len(some := np.flatnonzero(np.isnan(here[:, 0]) & (asked.end > asked.begin))):
        last = Windows(asked.end - 1, asked.end, np.ones_like(asked.end))
        here[some] = last.history(table, store.own_places, some).position[:, 0]
    if len(lacking := asked.user_id[~np.nan_to_num(here).any(1)]):
        whose = f", and the user {shown(lacking[0])} has neither" if lacking[0] else ""
        raise InputError(
            f"radius_km needs latitude and longitude, or a last check-in with a known position{whose}"
        )
    return here


def _batches(
    store: FeatureStore, table: CheckIns, asked: Questions, here: Array, filters: CandidateFilter
) -> Iterator[tuple[Array, RequestBatch]]:
    """With the request for each of a batch's rows. One with a position has a window to itself."""
    users = store.numbers_of(asked.user_id)
    windows, served = request_windows(
        asked.begin, asked.end, np.isfinite(here[:, 0]) * np.arange(1, len(here) + 1)
    )
    starts = np.cumsum(windows.count) - windows.count
    for some in windows.batches(table):
        count, history = windows.count[some], windows.history(table, store.own_places, some)
        requests = served[runs(starts[some], count)]
        rows, first = np.flatnonzero(np.arange(count.max()) < count[:, None]), requests[:, 0]
        queries = history.queries(asked.time[requests], asked.utc_offset[requests])
        excluded = (
            _places_in(store, table, asked.begin[first], windows.begin[some]) if filters.new_only else None
        )
        yield requests.take(rows), RequestBatch(users[first], history, queries, rows, here[first], excluded)


def _places_in(store: FeatureStore, table: CheckIns, begin: Array, end: Array) -> Array:
    """The distinct places in each run of rows, padded with -1."""
    found = {
        run: np.unique(store.own_places.rows_at(table, np.arange(begin[run], end[run]))["place"])
        for run in np.flatnonzero(end > begin)
    }
    places = np.full((len(begin), max(map(len, found.values()), default=0)), -1)
    for run, each in found.items():
        places[run, : len(each)] = each
    return places


def _pad(
    store: FeatureStore, ranking: Ranking, filters: CandidateFilter, here: Array, rows: dict[str, Array]
) -> None:
    """Fills one request's ranking with popular places. They score 0, unless they are all that it has."""
    ranked = int(np.isfinite(ranking.score).sum())
    taken = np.union1d(ranking.place[:ranked], rows["place"] if filters.new_only else _NO_PLACES)
    places, scores = search(store.place_index, filters, here, taken, len(ranking.score) - ranked)
    added = slice(ranked, ranked + len(places))
    ranking.place[added], ranking.own_place[added], ranking.score[added] = places, -1, scores * (not ranked)
    ranking.reason[added] = "popular" if np.isnan(here[0]) else "popular nearby"
