"""Chooses candidates from a pool: a weighted sample to train on, or the top ones to rank."""

import numpy as np

from fedkg.tasks.poi.common.candidate_pool import CandidatePool, find
from fedkg.tasks.poi.common.candidate_set import Choice
from fedkg.tasks.poi.common.history import Array, History, along

# Tuned.
SAMPLED_KNOWN = 14
SAMPLED_NEW = 10
MAX_TARGETS = 128


def is_target(history: History, *, first_visits: bool = False) -> Array:
    """The check-ins to predict: the latest ones that have an earlier check-in. [users, check-ins]"""
    check_ins = np.arange(history.hours.shape[1])
    left = history.length[:, None] - check_ins
    marked: Array = (history.hours > history.hours[:, :1]) & (left > 0) & (left <= MAX_TARGETS)
    if first_visits:
        marked &= along(history.first, history.visit) == check_ins
    return marked


def visited_columns(pool: CandidatePool, targets: Array) -> tuple[Array, Array]:
    """Where each query's check-in went: its column among known places, and that in the pool, or -1.

    Both are -1 for a new place that was not retrieved. [users x queries]
    """
    visit = along(pool.history.visit, targets)
    known = along(pool.history.first, visit) < pool.queries.cut
    user, query, column = find(pool.place, along(pool.history.place, visit), len(pool.place_index.places))
    new = np.full(visit.shape, -1)
    new[user, query] = np.where(pool.proposal[user, query, column] > 0, column, -1)
    return np.where(known, visit, -1).ravel(), np.where(known, -1, new).ravel()


def sample(
    pool: CandidatePool, rows: Array, known: Array, new: Array, rng: np.random.Generator
) -> tuple[Choice, Array]:
    """Sampled softmax: a few candidates for each query, weighted to estimate the softmax over all.

    `known` and `new` are as from `visited_columns`. Also gives the candidate that was visited.
    """
    proposal = of_rows(pool.proposal, rows)
    label = np.where(known >= 0, 0, SAMPLED_KNOWN)
    known, known_weight = priority_sample(of_rows(pool.visit_share, rows), known, SAMPLED_KNOWN, rng)
    new, new_weight = priority_sample(proposal, new, SAMPLED_NEW, rng)
    return Choice(rows, known, new, np.hstack([known_weight, along(proposal, new) * new_weight])), label


def priority_sample(
    proposal: Array, forced: Array, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Priority sampling: `count` columns of each row, `forced` first, and their weights.

    A weight is 1 / the inclusion probability, or 0 for padding. A `forced` of -1 forces no column.
    """
    rows, columns = proposal.shape
    if columns <= count:
        proposal = np.hstack([proposal, np.zeros((rows, count + 1 - columns), np.float32)])
    priority = proposal / (1 - rng.random(proposal.shape, np.float32))
    present = np.flatnonzero(forced >= 0)
    priority[present, forced[present]] = np.inf
    order = best_first(priority, count + 1)
    threshold = np.maximum(along(priority, order[:, count:]), 1e-30)
    inclusion = np.minimum(along(proposal, order[:, :count]) / threshold, 1)
    return np.minimum(order[:, :count], columns - 1), (inclusion > 0) / np.maximum(inclusion, 1e-30)


def top_candidates(
    pool: CandidatePool, rows: Array, count: int, *, known: Array | None, new: Array | None = None
) -> Choice:
    """The `count` new places that the proposal ranks first, and the known places.

    `known` and `new` mark the places that are allowed. Without `known` none are, and without `new` all.
    """
    proposal = of_rows(pool.proposal if new is None else pool.proposal * new, rows)
    top = largest(proposal, count)
    weight = np.zeros((len(rows), 0), np.float32) if known is None else of_rows(known, rows)
    columns = np.broadcast_to(np.arange(weight.shape[1]), weight.shape)
    return Choice(rows, columns, top, np.hstack([weight, along(proposal, top)]))


def of_rows(table: Array, rows: Array) -> Array:
    """From [users, queries, columns] to [rows, columns]."""
    return table.reshape(-1, table.shape[-1]).take(rows, 0)


def largest(values: Array, count: int) -> Array:
    """The columns of each row's `count` largest values, in any order."""
    if count >= values.shape[1]:
        return np.broadcast_to(np.arange(values.shape[1]), values.shape)
    return np.argpartition(values, -count)[:, -count:]


def best_first(values: Array, count: int) -> Array:
    """The columns of each row's `count` largest values, in order."""
    top = largest(values, count)
    return along(top, np.argsort(-along(values, top)))
