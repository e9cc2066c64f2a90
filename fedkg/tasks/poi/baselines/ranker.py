"""Lets a SASRec answer for a personal model, which does the rest: files, histories and cold starts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from fedkg.tasks.poi.baselines.sasrec import WINDOW, SasRec
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.personal import storage
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter, Pick
from fedkg.tasks.poi.personal.feature_store import FeatureStore

FILE = "sasrec-1.safetensors"
"""The number is the format's version."""


@dataclass(frozen=True)
class SasRecRanker:
    """Ranks the catalogue's places by the order of a user's visits. It is not told the time of day."""

    network: SasRec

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
        listed = np.arange(len(knowledge.own_places.catalog))
        place = np.where(rows["place"] < len(listed), rows["place"], -1).astype(np.int64)
        cuts = np.searchsorted(rows["time"], time)
        lengths = np.minimum(cuts, WINDOW)
        # A shorter window is padded with later check-ins, which causal attention does not read.
        tokens = place.take((cuts - lengths)[:, None] + np.arange(lengths.max()), mode="clip") + 1
        logits = self.network.next_places(torch.from_numpy(tokens), torch.from_numpy(lengths))
        if wish is not None:
            places = knowledge.own_places.places
            listed = listed[wish.allows(listed, places.position[listed], places.category[listed])]
            logits = logits[:, listed]
        best = logits.topk(min(k, len(listed))).indices
        answers = []
        for cut, found, shares in zip(
            cuts, best.numpy(), logits.softmax(1).gather(1, best).tolist(), strict=True
        ):
            own = dict(zip(place[:cut].tolist(), rows["own_place"][:cut].tolist(), strict=True))
            answers.append(
                [
                    Pick(each, own.get(each, -1), share, "visited before" if each in own else "somewhere new")
                    for each, share in zip(listed[found].tolist(), shares, strict=True)
                ]
            )
        return answers

    def save(self, folder: Path) -> None:
        storage.write_tensors(folder / FILE, self.network.state_dict())

    @classmethod
    def load(cls, folder: Path) -> Self:
        weights = storage.read_tensors(folder / FILE)
        with storage.reading(folder / FILE):
            network = SasRec(len(weights["places.weight"]) - 1)
            network.load_state_dict(weights)
        return cls(network)
