"""Splits a silo's check-ins by time: the earlier ones to train on, and each user's latest to validate on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedkg.tasks.poi.common.candidate_pool import CandidatePool
from fedkg.tasks.poi.common.candidate_sampling import MAX_TARGETS, is_target, of_rows, sample, visited_columns
from fedkg.tasks.poi.common.examples import Examples, joined
from fedkg.tasks.poi.common.history import Array, along, compacted
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.discovery_features import sampled_discoveries
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.windows import latest_windows

MAX_EXAMPLES = 200_000
# A check-in at a new place that was not retrieved makes no example, and a large silo may have little else.
MAX_QUERIES = 2 * MAX_EXAMPLES
MAX_RANKED = 1_500
HELD_OUT = 0.1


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
    table_row: Array


def prepare(
    table: CheckIns, store: FeatureStore, rng: np.random.Generator, share: float = HELD_OUT
) -> DataSplits:
    """Holds out the latest `share` of each user's check-ins."""
    training, held_out = [], []
    cases = [ValidationCases(np.zeros(0, int), np.zeros(0, bool), np.zeros(0))]
    parts = _random_users(table, rng)
    for some in parts:
        for users, pool, rows, known, new, late, table_row in _targets(table, store, some, share):
            usable = (known >= 0) | (new >= 0)
            if usable.any():
                choice, label = sample(pool, rows[usable], known[usable], new[usable], rng)
                drawn = Examples.of(store.candidates(users, pool, choice).features(), label)
                training.append(drawn.where(~late[usable]))
                held_out.append(drawn.where(late[usable]))
            cases.append(
                ValidationCases(
                    table_row[late], known[late] < 0, _most_visited_ranks(pool, rows[late], known[late])
                )
            )
        if sum(map(len, training)) >= MAX_EXAMPLES:
            break
    return DataSplits(
        joined(training), joined(held_out), _of_first_users(cases, table, np.concatenate(parts))
    )


def for_discovery(
    table: CheckIns, store: FeatureStore, rng: np.random.Generator
) -> tuple[Examples | None, Examples | None]:
    """The same split's first visits, to train on and held out."""
    training, held_out = [], []
    for some in _random_users(table, rng):
        for users, pool, rows, _, new, late, _ in _targets(table, store, some, HELD_OUT, first_visits=True):
            if not (retrieved := new >= 0).any():
                continue
            choice, usable = sampled_discoveries(pool, rows[retrieved], new[retrieved], rng)
            if usable.any():
                drawn = Examples.of(
                    store.discoveries(users, pool, choice).features(), np.zeros_like(choice.rows)
                )
                training.append(drawn.where(~late[retrieved][usable]))
                held_out.append(drawn.where(late[retrieved][usable]))
        if sum(map(len, training)) >= MAX_EXAMPLES:
            break
    return joined(training), joined(held_out)


def _random_users(table: CheckIns, rng: np.random.Generator) -> list[Array]:
    """Users with about `MAX_QUERIES` targets, in ten random parts. Within a part, batches go by size."""
    order = rng.permutation(np.flatnonzero(np.diff(table.starts) > 1))
    targets = np.cumsum(np.minimum(np.diff(table.starts)[order] - 1, MAX_TARGETS))
    return np.split(order, np.searchsorted(targets, np.linspace(0, MAX_QUERIES, 11)[1:]) + 1)[:-1]


def _targets(
    table: CheckIns, store: FeatureStore, users: Array, share: float, *, first_visits: bool = False
) -> Iterator[_Targets]:
    windows = latest_windows(table, users)
    windows = replace(windows, count=np.minimum(windows.end - windows.begin - 1, MAX_TARGETS))
    # Where all of a window's check-ins share one second, none follows another.
    timed = np.flatnonzero(table.time[windows.begin] < table.time[windows.end - 1])
    users, windows = users[timed], windows[timed]
    for some in windows.batches(table, scale=2):
        history, numbers = (
            windows.history(table, store.own_places, some),
            store.numbers_of(table.users[users[some]]),
        )
        marked, check_ins = is_target(history), np.arange(history.visit.shape[1])
        if first_visits:
            marked &= along(history.first, history.visit) == check_ins
        targets = compacted(np.broadcast_to(check_ins, marked.shape), marked, -1)
        rows, targets = (
            np.flatnonzero(targets >= 0),
            np.where(targets < 0, history.length[:, None] - 1, targets),
        )
        pool = store.pool(numbers, history, history.queries_at(targets), wide=first_visits)
        late = targets >= history.length[:, None] * (1 - share) - 0.5
        columns = *visited_columns(pool, targets), late, windows.begin[some, None] + targets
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
