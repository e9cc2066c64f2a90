"""A silo's check-ins as examples: the earlier ones to learn from, and each user's latest to validate on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedkg.tasks.poi.common import candidate_sampling
from fedkg.tasks.poi.common.candidate_sampling import Examples
from fedkg.tasks.poi.common.candidate_set import CandidateSet
from fedkg.tasks.poi.common.history import Array, latest
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.ranker import RANKED_NEW

MAX_EXAMPLES = 200_000
# A check-in at a new place that was not on offer makes no example, and a large silo may have little else.
MAX_MOMENTS = 2 * MAX_EXAMPLES
MAX_RANKED = 1_500
HELD_OUT = 0.1


@dataclass(frozen=True)
class ValidationCase:
    """One user's held-out check-ins, with all the candidates that a real request would rank."""

    user_id: str
    time: Array
    utc_offset: Array
    poi_id: Array
    new: Array
    most_visited_rank: Array
    candidates: Examples
    visited: Tensor
    """Marks the candidate that was visited, if it is among them."""

    def ranks(self, score: Callable[[Examples], Tensor]) -> Array:
        logits = score(self.candidates)
        truth = logits.where(self.visited, -torch.inf).amax(1, keepdim=True)
        return np.where(self.visited.any(1), (logits >= truth).sum(1), np.inf)


@dataclass
class DataSplits:
    training: Examples | None = None
    held_out: Examples | None = None
    exams: list[ValidationCase] = field(default_factory=list)


def _scenes(
    table: CheckIns, knowledge: FeatureStore, rng: np.random.Generator
) -> Iterator[tuple[str, dict[str, Array], Array, CandidateSet, candidate_sampling.Features]]:
    for user_id in rng.permutation(table.users):
        rows = latest(knowledge.own_places.rows_of(table, user_id))
        targets = candidate_sampling.targets_of(rows)
        if len(targets):
            asked = rows["time"][targets], rows["utc_offset"][targets]
            yield user_id, rows, targets, *knowledge.scene(user_id, rows, *asked)


def prepare(table: CheckIns, knowledge: FeatureStore, rng: np.random.Generator) -> DataSplits:
    training: list[Examples] = []
    held_out: list[Examples] = []
    exams: list[ValidationCase] = []
    count = ranked = seen = 0
    for user_id, rows, targets, scene, extra in _scenes(table, knowledge, rng):
        visited = candidate_sampling.visited_columns(scene, targets)
        late = targets >= len(rows["time"]) * (1 - HELD_OUT) - 0.5
        usable = np.flatnonzero(visited >= 0)
        drawn = candidate_sampling.sample(scene, usable, visited[usable], rng, extra)
        early = int(np.count_nonzero(~late[usable]))
        training.append(drawn[:early])
        held_out.append(drawn[early:])
        if late.any() and ranked < MAX_RANKED:
            moments = np.flatnonzero(late)
            candidates, columns = candidate_sampling.likeliest(scene, moments, RANKED_NEW, extra)
            last = {name: column[targets[late]] for name, column in rows.items()}
            truth = visited[late]
            exam = ValidationCase(
                user_id=user_id,
                time=last["time"],
                utc_offset=last["utc_offset"],
                poi_id=table.place_ids[last["own_place"]],
                new=(truth < 0) | (truth >= scene.known),
                most_visited_rank=_most_visited_ranks(scene, moments, truth),
                candidates=candidates,
                visited=torch.from_numpy(columns == truth[:, None]),
            )
            exams.append(exam)
            ranked += len(moments)
        count, seen = count + early, seen + len(targets)
        if count >= MAX_EXAMPLES or seen >= MAX_MOMENTS:
            break
    return DataSplits(candidate_sampling.joined(training), candidate_sampling.joined(held_out), exams)


def _most_visited_ranks(scene: CandidateSet, moments: Array, truth: Array) -> Array:
    # The usual share favours recent visits, and is below 1, so it only breaks ties.
    counts = scene.habits.counts[moments] + scene.spread[moments] / 2
    known = (truth >= 0) & (truth < scene.known)
    own = np.take_along_axis(counts, np.where(known, truth, 0)[:, None], 1)
    return np.where(known, (counts >= own).sum(1), np.inf)


def synthetic_examples(table: CheckIns, knowledge: FeatureStore, rng: np.random.Generator) -> Examples | None:
    parts = []
    for _, _, targets, scene, extra in _scenes(table, knowledge, rng):
        visited = candidate_sampling.visited_columns(scene, targets)
        usable = np.flatnonzero(visited >= 0)
        parts.append(candidate_sampling.sample(scene, usable, visited[usable], rng, extra))
    return candidate_sampling.joined(parts)
