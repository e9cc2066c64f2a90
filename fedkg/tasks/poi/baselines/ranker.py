"""SASRec as a `Ranker`. `PlaceModel` does the rest: files, histories and cold starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from fedkg.tasks.poi.baselines.sasrec import WINDOW, SasRec
from fedkg.tasks.poi.personal import storage
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter, RankedPlace
from fedkg.tasks.poi.personal.feature_store import FeatureStore, UserRequest

FILE = "sasrec-1.safetensors"
"""The number is the format's version."""


@dataclass(frozen=True)
class SasRecRanker:
    """Ranks the catalogue's places by the order of a user's visits. It does not read the time of day."""

    network: SasRec

    def rank(
        self, store: FeatureStore, request: UserRequest, k: int, filters: CandidateFilter | None
    ) -> list[list[RankedPlace]]:
        rows, listed = request.rows, np.arange(len(store.own_places.catalog))
        place = np.where(rows["place"] < len(listed), rows["place"], -1).astype(np.int64)
        cuts = np.searchsorted(rows["time"], request.time)
        lengths = np.minimum(cuts, WINDOW)
        # A shorter window is padded with later check-ins, which causal attention does not read.
        tokens = place.take((cuts - lengths)[:, None] + np.arange(lengths.max()), mode="clip") + 1
        logits = self.network.next_places(torch.from_numpy(tokens), torch.from_numpy(lengths))
        if filters is not None:
            places = store.own_places.places
            listed = listed[filters.allows(listed, places.position[listed], places.category[listed])]
            logits = logits[:, listed]
        best = logits.topk(min(k, len(listed))).indices
        found, scores = listed[best.numpy()].tolist(), logits.softmax(1).gather(1, best).tolist()

        def ranked(cut: int, found: list[int], scores: list[float]) -> list[RankedPlace]:
            own = dict(zip(place[:cut].tolist(), rows["own_place"][:cut].tolist(), strict=True))
            return [
                RankedPlace(
                    each, own.get(each, -1), score, "visited before" if each in own else "somewhere new"
                )
                for each, score in zip(found, scores, strict=True)
            ]

        return list(map(ranked, cuts, found, scores))

    def save(self, folder: Path) -> None:
        storage.write_tensors(folder / FILE, self.network.state_dict())

    @classmethod
    def load(cls, folder: Path) -> Self:
        weights = storage.read_tensors(folder / FILE)
        with storage.reading(folder / FILE):
            network = SasRec(len(weights["places.weight"]) - 1)
            network.load_state_dict(weights)
        return cls(network)
