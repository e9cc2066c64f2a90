"""Ranks a user's candidates with the personal network, and says why."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedkg.tasks.poi.common.candidate_sampling import Examples, likeliest
from fedkg.tasks.poi.common.candidate_set import SURROUNDINGS
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.scorer import SHARED, Scorer, prior_logits
from fedkg.tasks.poi.common.user_features import HABITS
from fedkg.tasks.poi.personal import collaborative_features, storage
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter, Pick, search
from fedkg.tasks.poi.personal.feature_store import FeatureStore

PERSONAL = Scorer(known=32, new=16, extra=len(collaborative_features.FEATURES))
RANKED_NEW = 96
FILE = "ranker.safetensors"

_NEW_FEATURES = (*SURROUNDINGS, *collaborative_features.FEATURES)
_KNOWN_FEATURES = (*HABITS, *_NEW_FEATURES)
# The first whose feature passes its threshold is the reason.
_WHY_KNOWN = (
    ("follows", 0.7, "often follows the last place"),
    ("hour and day type", 0.3, "usual at this hour"),
    ("weekday", 0.3, "usual on this weekday"),
    ("usual", 0.0, "a regular place"),
    ("days ago", 0.5, "visited lately"),
    ("usual", -np.inf, "visited before"),
)
_WHY_NEW = (
    ("comes next", 0.7, "others go there next"),
    ("short walk", 1.0, "a short walk away"),
    ("kindred", 1.0, "visited by people with similar places"),
    ("taste", 0.7, "of a kind that the user likes"),
    ("popular", 0.7, "popular"),
    ("district", -1.0, "in a familiar area"),
    ("popular", -np.inf, "somewhere new"),
)


@dataclass(frozen=True, kw_only=True)
class PersonalRanker:
    """Three scorers' weights, and how their opinions are blended."""

    shared: Tensor = field(default_factory=lambda: torch.zeros(SHARED.size))
    local: Tensor = field(default_factory=lambda: torch.zeros(PERSONAL.size))
    """Learnt from the silo's check-ins alone."""
    student: Tensor = field(default_factory=lambda: torch.zeros(PERSONAL.size))
    """The shared scorer, widened and tuned by PKD."""
    blend: Tensor = field(default_factory=lambda: torch.tensor([1.0, 0.0, 0.0, 0.0]))

    @cached_property
    def _three(self) -> Tensor:
        """One call for all, because a single request's time goes on calls and not on arithmetic."""
        return torch.stack([PERSONAL.widened(SHARED, self.shared, seed=0), self.local, self.student])

    def opinions(self, examples: Examples, guess: Tensor) -> Tensor:
        """[moments, candidates, 4]: the three scorers', and one that takes the shared scorer's back.

        The last swaps its order of the new places for that of the silo's own scorers, which see the crowd.
        """
        thrice = examples.map(lambda tensor: tensor.float().expand(3, *tensor.shape))
        three = PERSONAL(self._three, thrice).permute(1, 2, 0)
        known = examples.known.shape[1]
        among_new = (guess[:, known:, None] + three[:, known:]).log_softmax(1)
        swap = (among_new[..., 1:].mean(-1) - among_new[..., 0]) * self.shared.any()
        return torch.cat([three, functional.pad(swap, (known, 0))[..., None]], -1)

    def __call__(self, examples: Examples) -> Tensor:
        guess = prior_logits(examples)
        return guess + self.opinions(examples, guess) @ self.blend

    @torch.inference_mode()
    def rank(
        self,
        knowledge: FeatureStore,
        user_id: str,
        rows: Mapping[str, Array],
        time: Array,
        utc_offset: Array,
        k: int,
        wish: CandidateFilter | None,
    ) -> list[list[Pick]]:
        here = also = allowed = None
        if wish is not None:
            here = None if wish.here is None else np.tile(wish.here, (len(time), 1))
            also = search(knowledge.world, wish, RANKED_NEW)[0]
        scene, extra = knowledge.scene(user_id, rows, time, utc_offset, here, also)
        if wish is not None:
            allowed = wish.allows(scene.place, scene.position, scene.category)
        examples, columns = likeliest(scene, np.arange(len(time)), max(RANKED_NEW, k), extra, allowed)
        logits = self(examples)
        best = logits.topk(min(k, logits.shape[1])).indices
        reasons = np.hstack(
            [
                _reasons(examples.known, _KNOWN_FEATURES, _WHY_KNOWN),
                _reasons(examples.new, _NEW_FEATURES, _WHY_NEW),
            ]
        )
        own_place = np.concatenate([scene.history.own_place, np.full(len(scene.place) - scene.known, -1)])
        table = (
            scene.place[columns],
            own_place[columns],
            logits.softmax(1).numpy(),
            reasons,
            examples.weight.numpy(),
        )
        chosen = np.arange(len(time))[:, None], best.numpy()
        picked = (column[chosen].tolist() for column in table)
        return [
            [Pick(*pick) for *pick, weight in zip(*moment, strict=True) if weight > 0]
            for moment in zip(*picked, strict=True)
        ]

    def save(self, folder: Path) -> None:
        storage.write_tensors(folder / FILE, {each.name: getattr(self, each.name) for each in fields(self)})

    @classmethod
    def load(cls, folder: Path) -> Self:
        tensors = storage.read_tensors(folder / FILE)
        with storage.reading(folder / FILE):
            return cls(**{name: tensors[name].view_as(empty) for name, empty in vars(cls()).items()})


def _reasons(features: Tensor, names: tuple[str, ...], why: tuple[tuple[str, float, str], ...]) -> Array:
    columns, thresholds, texts = zip(*why, strict=True)
    passes = features[..., list(map(names.index, columns))].float().numpy() > thresholds
    reasons: Array = np.array(texts, object)[passes.argmax(-1)]
    return reasons
