"""Splits a silo's check-ins by time: the earlier ones to train on, and each user's latest to validate on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkg.tasks.poi.common import candidate_sampling
from fedkg.tasks.poi.common.candidate_sampling import Examples, joined, targets_of, top_candidates
from fedkg.tasks.poi.common.candidate_set import CandidateSet
from fedkg.tasks.poi.common.history import Array, latest
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.feature_store import FeatureStore, UserRequest
from fedkg.tasks.poi.personal.ranker import RANKED_NEW

MAX_EXAMPLES = 200_000
# A check-in at a new place that was not retrieved makes no example, and a large silo may have little else.
MAX_QUERIES = 2 * MAX_EXAMPLES
MAX_RANKED = 1_500  # Held-out check-ins that are ranked against all their candidates.
HELD_OUT = 0.1


@dataclass(frozen=True)
class ValidationCase:
    """One user's held-out check-ins, with all the candidates that a real request would rank."""

    request: UserRequest
    poi_id: Array
    new: Array
    """Whether each check-in was the user's first at its place."""
    most_visited_rank: Array
    """The visited place's rank under the baseline that orders places by the user's visits."""
    examples: Examples
    visited: Tensor
    """Marks the candidate that was visited, if it is among them."""

    def ranks(self, score: Callable[[Examples], Tensor]) -> Array:
        logits = score(self.examples)
        truth = logits.where(self.visited, -torch.inf).amax(1, keepdim=True)
        return np.where(self.visited.any(1), (logits >= truth).sum(1), np.inf)


class DataSplits(NamedTuple):
    training: Examples | None
    held_out: Examples | None
    cases: list[ValidationCase]


def prepare(
    table: CheckIns, store: FeatureStore, rng: np.random.Generator, share: float = HELD_OUT
) -> DataSplits:
    """Holds out the latest `share` of each user's check-ins."""
    training, held_out, cases = [], [], []
    count = ranked = seen = 0
    for user_id in rng.permutation(table.users):
        rows = latest(store.own_places.rows_of(table, user_id))
        targets = targets_of(rows)
        if not len(targets):
            continue
        request = UserRequest(user_id, rows, rows["time"][targets], rows["utc_offset"][targets])
        candidates = store.candidates(request)
        visited = candidate_sampling.visited_columns(candidates, targets)
        late = targets >= len(rows["time"]) * (1 - share) - 0.5
        usable = np.flatnonzero(visited >= 0)
        drawn = candidate_sampling.sample(candidates, usable, visited[usable], rng)
        early = int(np.count_nonzero(~late[usable]))
        training.append(drawn[:early])
        held_out.append(drawn[early:])
        if late.any() and ranked < MAX_RANKED:
            queries, truth = np.flatnonzero(late), visited[late]
            examples, columns = top_candidates(candidates, queries, RANKED_NEW)
            case = ValidationCase(
                request=request._replace(time=request.time[late], utc_offset=request.utc_offset[late]),
                poi_id=table.place_ids[rows["own_place"][targets[late]]],
                new=(truth < 0) | (truth >= candidates.known),
                most_visited_rank=_most_visited_ranks(candidates, queries, truth),
                examples=examples,
                visited=torch.from_numpy(columns == truth[:, None]),
            )
            cases.append(case)
            ranked += len(queries)
        count, seen = count + early, seen + len(targets)
        if count >= MAX_EXAMPLES or seen >= MAX_QUERIES:
            break
    return DataSplits(joined(training), joined(held_out), cases)


def _most_visited_ranks(candidates: CandidateSet, queries: Array, truth: Array) -> Array:
    # `visit_share` favours recent visits and is below 1, so it only breaks ties.
    counts = candidates.user.counts[queries] + candidates.visit_share[queries] / 2
    known = (truth >= 0) & (truth < candidates.known)
    own = np.take_along_axis(counts, np.where(known, truth, 0)[:, None], 1)
    return np.where(known, (counts >= own).sum(1), np.inf)
