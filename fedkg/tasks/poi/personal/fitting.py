"""The personal track. It reads the whole silo, so nothing here may ever feed a release."""

from collections.abc import Sequence

import numpy as np

from fedkg.task.context import Context
from fedkg.task.model import Comparison, Fit
from fedkg.task.stage import State
from fedkg.tasks.poi.common import state_keys
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal import data_splits, evaluation, local_stgan, pkd, synthesis
from fedkg.tasks.poi.personal.data_splits import ValidationCase
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.model import PlaceModel
from fedkg.tasks.poi.personal.ranker import PersonalRanker

SYNTHETIC_USERS = 40
ENOUGH_TO_JUDGE = 100
"""With fewer held-out check-ins, validation could not tell whether synthetic ones help."""


def fit(table: CheckIns, context: Context, state: State | None, previous: PlaceModel | None) -> Fit:
    rng = np.random.default_rng(context.seed)
    knowledge = FeatureStore.of(table, context.public, state, context.seed)
    prepared = data_splits.prepare(table, knowledge, rng)

    synthetic = None
    if context.settings.stgan and context.settings.pkd and len(prepared.held_out or ()) >= ENOUGH_TO_JUDGE:
        made = local_stgan.synthetic_check_ins(table, context.public, state, SYNTHETIC_USERS, context.seed)
        synthetic = data_splits.synthetic_examples(made, knowledge, rng)

    shared = None if state is None else state[state_keys.WEIGHTS]
    teacher = previous.ranker if previous and isinstance(previous.ranker, PersonalRanker) else None
    ranker, readings = pkd.train(
        prepared, shared, teacher, synthetic, distil=context.settings.pkd, seed=context.seed
    )

    exams = prepared.exams
    ranks = {"most visited": _joined([exam.most_visited_rank for exam in exams])}
    if shared is not None:
        as_released = PersonalRanker(shared=shared)
        ranks["shared"] = _joined([exam.ranks(as_released) for exam in exams])
    ranks["personal"] = _joined([exam.ranks(ranker) for exam in exams])
    new = _joined([exam.new for exam in exams])
    validation = {name: evaluation.score(rank, new) for name, rank in ranks.items()}
    generator = synthesis.generator_state(state) if state and context.settings.stgan else {}
    return Fit(
        model=PlaceModel(knowledge, ranker, generator, validation),
        metric="Acc@1",
        scores={name: parts["all"].acc1 if exams else np.nan for name, parts in validation.items()},
        comparison=_compare(ranks["personal"], _ranks_of(previous, table, exams)) if previous else None,
        metrics=readings,
    )


def _joined(parts: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0), *parts])


def _ranks_of(model: PlaceModel, table: CheckIns, exams: Sequence[ValidationCase]) -> Array:
    ranks = []
    for exam in exams:
        answers = model.suggest(table, exam.user_id, exam.time, exam.utc_offset, 10)
        for truth, answer in zip(exam.poi_id, answers, strict=True):
            ranks.append(next((i + 1 for i, place in enumerate(answer) if place.poi_id == truth), np.inf))
    return np.array(ranks, float)


def _compare(ranks: Array, previous: Array) -> Comparison | None:
    """By NDCG@10, within one standard error: otherwise chance would refuse every other refresh."""
    if not len(ranks):
        return None
    new, old = evaluation.gains(ranks), evaluation.gains(previous)
    margin = float((new - old).std() / np.sqrt(len(new)))
    return Comparison(
        metric="NDCG@10",
        new=float(new.mean()),
        previous=float(old.mean()),
        margin=margin,
        higher_is_better=True,
    )
