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
from fedkg.tasks.poi.personal import discovery_training, evaluation, local_stgan, pkd, synthesis
from fedkg.tasks.poi.personal.data_splits import Splitter, reserved_rows
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.model import PlaceModel
from fedkg.tasks.poi.personal.ranker import PersonalRanker

SYNTHETIC_USERS = 40
ADAPTED_USERS, ADAPTED_FOR_DISCOVERY = 0.2, 0.5
"""Tuned: with fewer users, `without_shared_track` falls short of a fit alone."""
MIN_HELD_OUT = 100
"""With fewer held-out check-ins, validation could not tell whether synthetic ones help."""


def fit(table: CheckIns, context: Context, state: State | None, previous: PlaceModel | None) -> Fit:
    settings, seed, rng = context.settings, context.seed, np.random.default_rng(context.seed)
    store = FeatureStore.of(table, context.public, state, seed)
    splitter = Splitter(table, store, rng)
    if state is not None:
        splitter = replace(splitter, reserved=reserved_rows(table, store))
    splits = splitter.all_visits()

    synthetic = None
    if (
        settings.local_stgan
        and settings.stgan
        and settings.pkd
        and len(splits.held_out or ()) >= MIN_HELD_OUT
    ):
        check_ins = local_stgan.synthetic_check_ins(table, context.public, state, SYNTHETIC_USERS, seed)
        synthetic = Splitter(check_ins, store, rng, held_out=0).all_visits().training

    teacher = previous.ranker if previous and isinstance(previous.ranker, PersonalRanker) else None
    ranker, metrics = pkd.train(splits, state, teacher, synthetic, distil=settings.pkd, seed=seed)

    # A job of 0.1.0 trained no network for discovery.
    shared_discovery = (state or {}).get(state_keys.DISCOVERY_WEIGHTS)
    discovery, blend = discovery_training.train(
        *splitter.first_visits(), shared_discovery, teacher if settings.pkd else None, seed
    )
    ranker = replace(ranker, discovery=discovery, discovery_blend=blend)

    model, cases = PlaceModel(store, ranker), splits.cases
    ranks = {"most visited": cases.most_visited_rank}
    if state is not None:
        ranks["shared"] = replace(model, ranker=PersonalRanker(shared=ranker.shared)).ranks(table, cases.row)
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


def without_shared_track(table: CheckIns, model: PlaceModel, reserved: Array, seed: int) -> PlaceModel:
    """Stands in for a fit alone, at a fraction of its cost. `model` was fitted on this table.

    The silo's networks have already learnt from all of its examples. They are tuned, on a sample of users, to
    the features that its own counts give.
    """
    assert isinstance(model.ranker, PersonalRanker)
    store = model.feature_store.alone()
    splitter = Splitter(table, store, np.random.default_rng(seed), 0, reserved, ADAPTED_USERS)
    ranker = pkd.adapted(model.ranker, splitter.all_visits().training, seed)
    first_visits, _ = replace(splitter, sampled=ADAPTED_FOR_DISCOVERY).first_visits()
    discovery, blend = discovery_training.adapted(model.ranker.discovery, first_visits, seed)
    return PlaceModel(store, replace(ranker, discovery=discovery, discovery_blend=blend))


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
