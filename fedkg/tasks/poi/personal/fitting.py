"""Fits and validates a silo's personal model."""

from dataclasses import replace
from datetime import datetime

import numpy as np

from fedkg.task.context import Context
from fedkg.task.model import Comparison, Fit
from fedkg.task.stage import State
from fedkg.tasks.poi.common import state_keys
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal import data_splits, discovery_training, evaluation, local_stgan, pkd, synthesis
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.model import PlaceModel
from fedkg.tasks.poi.personal.ranker import PersonalRanker

SYNTHETIC_USERS = 40
MIN_HELD_OUT = 100
"""With fewer held-out check-ins, validation could not tell whether synthetic ones help."""


def fit(table: CheckIns, context: Context, state: State | None, previous: PlaceModel | None) -> Fit:
    settings, seed, rng = context.settings, context.seed, np.random.default_rng(context.seed)
    store = FeatureStore.of(table, context.public, state, seed)
    splits = data_splits.prepare(table, store, rng)

    synthetic = None
    if (
        settings.local_stgan
        and settings.stgan
        and settings.pkd
        and len(splits.held_out or ()) >= MIN_HELD_OUT
    ):
        check_ins = local_stgan.synthetic_check_ins(table, context.public, state, SYNTHETIC_USERS, seed)
        synthetic = data_splits.prepare(check_ins, store, rng, share=0).training

    shared = None if state is None else state[state_keys.WEIGHTS]
    teacher = previous.ranker if previous and isinstance(previous.ranker, PersonalRanker) else None
    ranker, metrics = pkd.train(splits, shared, teacher, synthetic, distil=settings.pkd, seed=seed)

    discovery, blend = discovery_training.train(*data_splits.for_discovery(table, store, rng), shared, seed)
    ranker = replace(ranker, discovery=discovery, discovery_blend=blend)

    model, cases = PlaceModel(store, ranker), splits.cases
    ranks = {"most visited": cases.most_visited_rank}
    if shared is not None:
        ranks["shared"] = replace(model, ranker=PersonalRanker(shared=shared.numpy())).ranks(table, cases.row)
    ranks["personal"] = model.ranks(table, cases.row)
    validation = {name: evaluation.score(rank, cases.new) for name, rank in ranks.items()}
    generator = synthesis.generator_state(state) if state and settings.stgan else {}
    model, scores = (
        replace(model, generator=generator, validation=validation),
        evaluation.acc1_scores(validation),
    )
    comparison = (
        _compare(ranks["personal"], previous, table, cases.row) if previous and len(cases.row) else None
    )
    return Fit(model=model, metric="Acc@1", scores=scores, comparison=comparison, metrics=metrics)


def _compare(ranks: Array, previous: PlaceModel, table: CheckIns, rows: Array) -> Comparison:
    """A paired comparison of NDCG@10. The margin of one standard error keeps noise from rejecting a fit.

    The previous model was selected on the check-ins that it held out, so only later ones count. With too few
    of those, as after a new job on the same data, all held-out check-ins do. Neither model trained on them.
    """
    newest = previous.card.newest_row if previous.card else None
    later = table.time[rows] > (datetime.fromisoformat(newest).timestamp() if newest else np.inf)
    counted = later if later.sum() >= MIN_HELD_OUT else slice(None)
    new, old = (evaluation.gains(each)[counted] for each in (ranks, previous.ranks(table, rows)))
    margin = float((new - old).std() / np.sqrt(len(new)))
    return Comparison(
        metric="NDCG@10",
        new=float(new.mean()),
        previous=float(old.mean()),
        margin=margin,
        higher_is_better=True,
    )
