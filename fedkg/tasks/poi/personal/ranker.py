"""Ranks a user's candidates with an ensemble of three scorers, and gives a reason for each."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedkg.tasks.poi.common.candidate_sampling import Examples, top_candidates
from fedkg.tasks.poi.common.candidate_set import CANDIDATE_FEATURES
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.scorer import SHARED, Scorer, prior_logits
from fedkg.tasks.poi.common.user_features import USER_FEATURES
from fedkg.tasks.poi.personal import storage
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter, RankedPlace, search
from fedkg.tasks.poi.personal.collaborative_features import COLLABORATIVE_FEATURES
from fedkg.tasks.poi.personal.feature_store import FeatureStore, UserRequest

PERSONAL = Scorer(known=32, new=16, extra=len(COLLABORATIVE_FEATURES))
RANKED_NEW = 96
FILE = "ranker.safetensors"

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

    shared: Tensor = field(default_factory=lambda: torch.zeros(SHARED.size))
    local: Tensor = field(default_factory=lambda: torch.zeros(PERSONAL.size))
    """Learnt from the silo's check-ins alone."""
    student: Tensor = field(default_factory=lambda: torch.zeros(PERSONAL.size))
    """The shared scorer, widened and tuned by PKD."""
    blend: Tensor = field(default_factory=lambda: torch.tensor([1.0, 0.0, 0.0, 0.0]))

    @cached_property
    def _stacked(self) -> Tensor:
        """Stacked for one batched call, because call overhead dominates a single request's time."""
        return torch.stack([PERSONAL.widened(SHARED, self.shared, seed=0), self.local, self.student])

    def ensemble_logits(self, examples: Examples, prior: Tensor) -> Tensor:
        """[queries, candidates, 4]: the three scorers' logits, and a correction among the new places.

        The correction moves the shared scorer's ranking of new places to that of the other two scorers,
        which have collaborative features.
        """
        repeated = examples.map(lambda tensor: tensor.float().expand(3, *tensor.shape))
        logits = PERSONAL(self._stacked, repeated).permute(1, 2, 0)
        known = examples.known.shape[1]
        among_new = (prior[:, known:, None] + logits[:, known:]).log_softmax(1)
        correction = (among_new[..., 1:].mean(-1) - among_new[..., 0]) * self.shared.any()
        return torch.cat([logits, functional.pad(correction, (known, 0))[..., None]], -1)

    def __call__(self, examples: Examples) -> Tensor:
        prior = prior_logits(examples)
        return prior + self.ensemble_logits(examples, prior) @ self.blend

    @torch.inference_mode()
    def rank(
        self, store: FeatureStore, request: UserRequest, k: int, filters: CandidateFilter | None
    ) -> list[list[RankedPlace]]:
        queries = np.arange(len(request.time))
        here = also = allowed = None
        if filters is not None:
            here = None if filters.here is None else np.tile(filters.here, (len(queries), 1))
            also = search(store.place_index, filters, RANKED_NEW)[0]
        candidates = store.candidates(request, here, also)
        if filters is not None:
            allowed = filters.allows(candidates.place, candidates.position, candidates.category)
        examples, columns = top_candidates(candidates, queries, max(RANKED_NEW, k), allowed)
        logits = self(examples)
        best = queries[:, None], logits.topk(min(k, logits.shape[1])).indices.numpy()
        known = _reasons(examples.known, _KNOWN_FEATURES, _KNOWN_REASONS)
        reasons = np.hstack([known, _reasons(examples.new, _NEW_FEATURES, _NEW_REASONS)])
        own_place = np.concatenate([candidates.history.own_place, np.full(candidates.proposal.shape[1], -1)])
        scores, weights = logits.softmax(1).numpy(), examples.weight.numpy()
        table = candidates.place[columns], own_place[columns], scores, reasons, weights
        return [
            [RankedPlace(*place) for *place, weight in zip(*query, strict=True) if weight > 0]
            for query in zip(*(column[best].tolist() for column in table), strict=True)
        ]

    def save(self, folder: Path) -> None:
        storage.write_tensors(folder / FILE, {each.name: getattr(self, each.name) for each in fields(self)})

    @classmethod
    def load(cls, folder: Path) -> Self:
        tensors = storage.read_tensors(folder / FILE)
        with storage.reading(folder / FILE):
            return cls(**{name: tensors[name].view_as(empty) for name, empty in vars(cls()).items()})


def _reasons(features: Tensor, names: tuple[str, ...], rules: tuple[tuple[str, float, str], ...]) -> Array:
    columns, thresholds, texts = zip(*rules, strict=True)
    passes = features[..., list(map(names.index, columns))].float().numpy() > thresholds
    reasons: Array = np.array(texts, object)[passes.argmax(-1)]
    return reasons
