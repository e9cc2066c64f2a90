"""Splits a silo's check-ins by time: the earlier ones to train on, and each user's latest to validate on.

A fit with a shared track also reserves some of the latest for measuring the gain from joining. It neither
learns from those nor chooses anything by them.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fedkg.tasks.poi.common.candidate_pool import USUAL_REACH, CandidatePool
from fedkg.tasks.poi.common.candidate_sampling import MAX_TARGETS, is_target, of_rows, sample, visited_columns
from fedkg.tasks.poi.common.discovery_set import REACH, sampled_discoveries
from fedkg.tasks.poi.common.examples import Examples, joined
from fedkg.tasks.poi.common.history import Array, along, compacted
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.windows import latest_windows

MAX_EXAMPLES = 200_000
# A check-in at a new place that was not retrieved makes no example, and a large silo may have little else.
MAX_QUERIES = 2 * MAX_EXAMPLES
MAX_RANKED = 1_500
HELD_OUT = 0.1
RESERVED_USERS, MAX_RESERVED_USERS = 0.5, 0.8
"""The share of users: as a rule, and where it takes more to reach `MIN_RESERVED` rows."""
MIN_RESERVED, MAX_RESERVED, MAX_RESERVED_A_USER = 30, 2_000, 10
_NO_ROWS = np.zeros(0, int)


class ValidationCases(NamedTuple):
    """Held-out check-ins, to be asked for as real requests would be."""

    row: Array
    """In the table."""
    new: Array
    """Whether the place was new to the user."""
    most_visited_rank: Array


class DataSplits(NamedTuple):
    training: Examples | None
    held_out: Examples | None
    cases: ValidationCases


class _Targets(NamedTuple):
    """A batch of users' check-ins to predict. The arrays after `rows` have an entry for each of those."""

    users: Array
    pool: CandidatePool
    rows: Array
    """The pool's queries that are not padding."""
    known: Array
    new: Array
    """As from `visited_columns`."""
    late: Array
    reserved: Array
    table_row: Array


def reserved_rows(table: CheckIns, store: FeatureStore) -> Array:
    """The latest tenth, and at least one, of the check-ins of some users who have two or more.

    A hash of the id picks the users, so that an earlier model, which may teach this one, reserved theirs too.
    Only those in the store count, since only they can be left out of the released counts. A silo with too
    few to measure anything reserves none.
    """
    lengths = np.diff(table.starts)
    draw = np.array([zlib.crc32(user.encode(errors="replace")) for user in table.users]) / 2**32
    counts = (
        (lengths // 10).clip(1, MAX_RESERVED_A_USER) * (lengths > 1) * (store.numbers_of(table.users) >= 0)
    )
    order = np.argsort(draw, kind="stable")
    total = counts[order].cumsum()
    needed = (total - counts[order] < MIN_RESERVED) & (total <= MAX_RESERVED_USERS * counts.sum())
    counts[order] *= needed | ((draw[order] < RESERVED_USERS) & (total <= MAX_RESERVED))
    if counts.sum() < MIN_RESERVED:
        return _NO_ROWS
    return np.flatnonzero(np.arange(len(table)) >= (table.starts[1:] - counts)[table.user])


@dataclass(frozen=True)
class Splitter:
    table: CheckIns
    store: FeatureStore
    rng: np.random.Generator
    held_out: float = HELD_OUT
    """The latest share of each user's check-ins."""
    reserved: Array = field(default_factory=lambda: _NO_ROWS)
    """Rows of the table that make no example."""
    sampled: float = 1.0
    """The share of users to read."""

    def all_visits(self) -> DataSplits:
        training: list[Examples] = []
        held_out: list[Examples] = []
        cases = [ValidationCases(_NO_ROWS, np.zeros(0, bool), np.zeros(0))]
        parts = self._random_users()
        for users, pool, rows, known, new, late, reserved, table_row in self._targets(parts, training):
            usable = ((known >= 0) | (new >= 0)) & ~reserved
            if usable.any():
                choice, label = sample(pool, rows[usable], known[usable], new[usable], self.rng)
                drawn = Examples.of(self.store.candidates(users, pool, choice).features(), label)
                training.append(drawn.where(~late[usable]))
                held_out.append(drawn.where(late[usable]))
            most_visited = _most_visited_ranks(pool, rows[late], known[late])
            cases.append(ValidationCases(table_row[late], known[late] < 0, most_visited))
        first_cases = _of_first_users(cases, self.table, np.concatenate(parts))
        return DataSplits(joined(training), joined(held_out), first_cases)

    def first_visits(self) -> tuple[Examples | None, Examples | None]:
        """For discovery: those to train on, and those held out."""
        training: list[Examples] = []
        held_out: list[Examples] = []
        for each in self._targets(self._random_users(), training, first_visits=True):
            visited = np.where(each.reserved, -1, each.new)
            choice, usable = sampled_discoveries(each.pool, each.rows, visited, self.rng)
            if usable.any():
                features = self.store.discoveries(each.users, each.pool, choice).features()
                drawn = Examples.of(features, np.zeros_like(choice.rows))
                training.append(drawn.where(~each.late[usable]))
                held_out.append(drawn.where(each.late[usable]))
        return joined(training), joined(held_out)

    def _random_users(self) -> list[Array]:
        """Users with about `MAX_QUERIES` targets, in ten random parts. Within a part, batches go by size."""
        lengths = np.diff(self.table.starts)
        order = self.rng.permutation(np.flatnonzero(lengths > 1))
        targets = np.cumsum(np.minimum(lengths[order] - 1, MAX_TARGETS))
        most = self.sampled * min(MAX_QUERIES, targets.max(initial=0))
        ends = np.searchsorted(targets, np.minimum(np.linspace(0, MAX_QUERIES, 11)[1:], most)) + 1
        return np.split(order, ends)[:-1]

    def _targets(
        self, parts: list[Array], training: list[Examples], *, first_visits: bool = False
    ) -> Iterator[_Targets]:
        """It stops after the part in which the caller's `training` examples have become enough."""
        for users in parts:
            yield from self._targets_of(users, first_visits=first_visits)
            if sum(map(len, training)) >= self.sampled * MAX_EXAMPLES:
                return

    def _targets_of(self, users: Array, *, first_visits: bool) -> Iterator[_Targets]:
        table, store = self.table, self.store
        windows = latest_windows(table, users)
        windows = replace(windows, count=np.minimum(windows.end - windows.begin - 1, MAX_TARGETS))
        # Where all of a window's check-ins share one second, none follows another.
        timed = np.flatnonzero(table.time[windows.begin] < table.time[windows.end - 1])
        users, windows = users[timed], windows[timed]
        for some in windows.batches(table, scale=2):
            history = windows.history(table, store.own_places, some)
            numbers = store.numbers_of(table.users[users[some]])
            marked, check_ins = (
                is_target(history, first_visits=first_visits),
                np.arange(history.visit.shape[1]),
            )
            targets = compacted(np.broadcast_to(check_ins, marked.shape), marked, -1)
            rows = np.flatnonzero(targets >= 0)
            targets = np.where(targets < 0, history.length[:, None] - 1, targets)
            pool = store.pool(
                numbers, history, history.queries_at(targets), reach=REACH if first_visits else USUAL_REACH
            )
            late = targets >= history.length[:, None] * (1 - self.held_out) - 0.5
            table_row = windows.begin[some, None] + targets
            columns = *visited_columns(pool, targets), late, np.isin(table_row, self.reserved), table_row
            yield _Targets(numbers, pool, rows, *(column.take(rows) for column in columns))


def _of_first_users(parts: list[ValidationCases], table: CheckIns, order: Array) -> ValidationCases:
    cases = ValidationCases(*map(np.concatenate, zip(*parts, strict=True)))
    turn = np.zeros(len(table.users), int)
    turn[order] = np.arange(len(order))
    user = np.searchsorted(table.starts, cases.row, "right") - 1
    first = np.lexsort((cases.row, turn[user]))[:MAX_RANKED]
    return ValidationCases(*(column[first] for column in cases))


def _most_visited_ranks(pool: CandidatePool, rows: Array, known: Array) -> Array:
    # `visit_share` favours recent visits and is below 1, so it only breaks ties.
    counts = of_rows(pool.user.counts + pool.visit_share / 2, rows)
    return np.where(known >= 0, (counts >= along(counts, np.maximum(known, 0)[:, None])).sum(1), np.inf)
