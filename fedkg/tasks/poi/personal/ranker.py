"""Ranks a user's candidates with three scorers or, for discovery, two, and gives a reason for each."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from fedkg.tasks.poi.common.candidate_pool import USUAL_REACH, CandidatePool, Reach
from fedkg.tasks.poi.common.candidate_sampling import best_first, top_candidates
from fedkg.tasks.poi.common.candidate_set import CANDIDATE_FEATURES, CandidateSet, Features
from fedkg.tasks.poi.common.discovery_set import REACH, top_discoveries
from fedkg.tasks.poi.common.history import Array, along
from fedkg.tasks.poi.common.network import (
    SHARED_ARCHITECTURE,
    Architecture,
    Networks,
    log_sum_exp,
    log_weights,
    prior_logits,
)
from fedkg.tasks.poi.common.user_features import F32, USER_FEATURES
from fedkg.tasks.poi.personal import discovery_features, storage
from fedkg.tasks.poi.personal.answering import Ranking, RequestBatch
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter, search
from fedkg.tasks.poi.personal.collaborative_features import COLLABORATIVE_FEATURES
from fedkg.tasks.poi.personal.feature_store import FeatureStore

PERSONAL_ARCHITECTURE = Architecture(known=32, new=16, extra=len(COLLABORATIVE_FEATURES))
DISCOVERY_ARCHITECTURE = Architecture(
    known=0, new=20, extra=len(discovery_features.FEATURES) - len(CANDIDATE_FEATURES)
)
RANKED_NEW = 96
FILE = "ranker.safetensors"
_NOT_OFFERED = F32(-1e30)

_NEW_FEATURES = (*CANDIDATE_FEATURES, *COLLABORATIVE_FEATURES)
_KNOWN_FEATURES = (*USER_FEATURES, *_NEW_FEATURES)
# (feature, threshold, reason). The first feature that passes its threshold gives the reason.
_KNOWN_REASONS = (
    ("follows_last_place", 0.7, "often follows the last place"),
    ("same_hour_and_day_type", 0.3, "usual at this hour"),
    ("same_weekday", 0.3, "usual on this weekday"),
    ("visit_share", 0.0, "a regular place"),
    ("visited_days_ago", 0.5, "visited lately"),
    ("visit_share", -np.inf, "visited before"),
)
_NEW_REASONS = (
    ("moves_from_last_place", 0.7, "others go there next"),
    ("short_walk", 1.0, "a short walk away"),
    ("similar_users", 1.0, "visited by people with similar places"),
    ("category_preference", 0.7, "of a kind that the user likes"),
    ("log_popularity", 0.7, "popular"),
    ("visits_in_district", -1.0, "in a familiar area"),
    ("log_popularity", -np.inf, "somewhere new"),
)


@dataclass(frozen=True, kw_only=True)
class PersonalRanker:
    """Three scorers' weights, and the `blend` that weighs their `ensemble_logits`."""

    shared: Array = field(default_factory=lambda: np.zeros(SHARED_ARCHITECTURE.size, F32))
    local: Array = field(default_factory=lambda: np.zeros(PERSONAL_ARCHITECTURE.size, F32))
    """Learnt from the silo's check-ins alone."""
    student: Array = field(default_factory=lambda: np.zeros(PERSONAL_ARCHITECTURE.size, F32))
    """The shared scorer, widened and tuned by PKD."""
    blend: Array = field(default_factory=lambda: np.array([1, 0, 0, 0], F32))
    discovery: Array = field(default_factory=lambda: np.zeros((0, DISCOVERY_ARCHITECTURE.size), F32))
    """Networks for requests that want only new places. Without any, the three scorers rank those too."""
    discovery_blend: Array = field(default_factory=lambda: np.zeros(0, F32))

    @cached_property
    def _networks(self) -> tuple[Networks, Networks]:
        layers = [
            SHARED_ARCHITECTURE.layers(self.shared),
            *map(PERSONAL_ARCHITECTURE.layers, (self.local, self.student)),
        ]
        return Networks.of([each[:3] for each in layers]), Networks.of([each[3:] for each in layers])

    @cached_property
    def _discovery_networks(self) -> Networks:
        return Networks.of([DISCOVERY_ARCHITECTURE.layers(each)[3:] for each in self.discovery])

    def discovery_logits(self, features: Features) -> Array:
        residuals = self._discovery_networks(features.new, features.context)
        logits: Array = log_weights(features.weight) + np.tensordot(self.discovery_blend, residuals, 1)
        return logits

    def ensemble_logits(self, features: Features, prior: Array) -> Array:
        """[4, queries, candidates]: the three scorers' logits, and a correction among the new places.

        It replaces the shared scorer's order by that of the other two, which have collaborative features.
        """
        of_known, of_new = self._networks
        known, logits = features.known.shape[2], np.zeros((4, *prior.shape), F32)
        logits[:3, :, :known] = of_known(features.known, features.context)
        logits[:3, :, known:] = new = of_new(features.new, features.context)
        if self.shared.any():
            new -= log_sum_exp(prior[:, known:] + new)
            logits[3, :, known:] = (new[1] + new[2]) / 2 - new[0]
        return logits

    def __call__(self, features: Features) -> Array:
        prior = prior_logits(features)
        logits: Array = prior + np.tensordot(self.blend, self.ensemble_logits(features, prior), 1)
        return logits

    def rank(self, store: FeatureStore, batch: RequestBatch, k: int, filters: CandidateFilter) -> Ranking:
        discovers = filters.new_only and len(self.discovery) > 0
        pool, history = _pool(store, batch, filters, REACH if discovers else USUAL_REACH), batch.history
        known, new = None if filters.new_only else pool.user.known, None
        if filters.narrows:
            new = filters.allows(batch.here, pool.position, pool.category)[:, None]
            if known is not None:
                known = known & filters.allows(batch.here, history.position, history.category)[:, None]
        candidates: CandidateSet
        if discovers:
            choice, logits_of = top_discoveries(pool, batch.rows, new), self.discovery_logits
            candidates = store.discoveries(batch.users, pool, choice)
        else:
            choice, logits_of = (
                top_candidates(pool, batch.rows, RANKED_NEW, known=known, new=new),
                self.__call__,
            )
            candidates = store.candidates(batch.users, pool, choice)
        features, offered = candidates.features(), choice.weight > 0
        logits = np.where(offered, logits_of(features), _NOT_OFFERED)
        best = best_first(logits, k)
        score = np.where(along(offered, best), np.exp(along(logits, best) - log_sum_exp(logits)), np.nan)
        slot, is_known = along(candidates.columns, best), best < choice.known.shape[1]
        owner, reason = candidates.owner[:, None], np.empty(best.shape, object)
        query = np.broadcast_to(np.arange(len(best))[:, None], best.shape)
        reason[is_known] = _reasons(
            features.known, query[is_known], best[is_known], _KNOWN_FEATURES, _KNOWN_REASONS
        )
        column = best[~is_known] - choice.known.shape[1]
        names = discovery_features.FEATURES if discovers else _NEW_FEATURES
        reason[~is_known] = _reasons(features.new, query[~is_known], column, names, _NEW_REASONS)
        own_place = np.where(is_known, history.own_place[owner, slot * is_known], -1)
        return Ranking(candidates.place[owner, slot], own_place, score, reason)

    def save(self, folder: Path) -> None:
        storage.write_arrays(folder / FILE, {each.name: getattr(self, each.name) for each in fields(self)})

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays = storage.read_arrays(folder / FILE)
        with storage.reading(folder / FILE):
            # Format 1 has no discovery networks.
            empty, count = cls(), len(arrays.get("discovery", ()))
            shapes = {name: each.shape for name, each in vars(empty).items() if each.size}
            if count:
                shapes |= {"discovery": (count, DISCOVERY_ARCHITECTURE.size), "discovery_blend": (count,)}
            return cls(**{name: arrays[name].reshape(shape) for name, shape in shapes.items()})


def _pool(store: FeatureStore, batch: RequestBatch, filters: CandidateFilter, reach: Reach) -> CandidatePool:
    """The best places by a request's position and filters join those around the user's own."""
    also, searched = None, np.flatnonzero(np.isfinite(batch.here[:, 0]) | filters.narrows)
    if len(searched):
        also = np.full((len(batch.users), RANKED_NEW), -1)
        for window in searched:
            found = search(store.place_index, filters, batch.here[window], also[0, :0], RANKED_NEW)[0]
            also[window, : len(found)] = found
    return store.pool(
        batch.users,
        batch.history,
        batch.queries,
        here=batch.here,
        also=also,
        excluded=batch.excluded,
        reach=reach,
    )


def _reasons(
    features: Array,
    query: Array,
    column: Array,
    names: tuple[str, ...],
    rules: tuple[tuple[str, float, str], ...],
) -> Array:
    read, thresholds, texts = zip(*rules, strict=True)
    passes = features[np.array(list(map(names.index, read))), query[:, None], column[:, None]] > thresholds
    reasons: Array = np.array(texts, object)[passes.argmax(-1)]
    return reasons
