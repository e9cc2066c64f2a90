"""SASRec as a `Ranker`. `PlaceModel` does the rest: files, histories and cold starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from fedkg.tasks.poi.baselines.sasrec import WINDOW, SasRec
from fedkg.tasks.poi.common.history import Array, along
from fedkg.tasks.poi.personal import storage
from fedkg.tasks.poi.personal.answering import Ranking, RequestBatch
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg.tasks.poi.personal.feature_store import FeatureStore

FILE = "sasrec-1.safetensors"
"""The number is the format's version."""


@dataclass(frozen=True)
class SasRecRanker:
    """Ranks the catalogue's places by the order of a user's visits. It does not read the time of day."""

    network: SasRec

    def rank(self, store: FeatureStore, batch: RequestBatch, k: int, filters: CandidateFilter) -> Ranking:
        window, query = np.divmod(batch.rows, batch.queries.cut.shape[1])
        parts = [
            self._rank_window(store, batch, each, batch.queries.cut[each, query[window == each]], k, filters)
            for each in range(len(batch.users))
        ]
        return Ranking(*map(np.concatenate, zip(*parts, strict=True)))

    def _rank_window(
        self,
        store: FeatureStore,
        batch: RequestBatch,
        window: int,
        cuts: Array,
        k: int,
        filters: CandidateFilter,
    ) -> Ranking:
        history, places, listed = batch.history, store.own_places.places, len(store.own_places.catalog)
        distinct = np.where(history.place[window] < listed, history.place[window], -1).astype(np.int64)
        lengths = np.minimum(cuts, WINDOW)
        # A shorter window is padded with later check-ins, which causal attention does not read.
        rows = (cuts - lengths)[:, None] + np.arange(lengths.max())
        tokens = distinct[history.visit[window]].take(rows, mode="clip") + 1
        logits = self.network.next_places(torch.from_numpy(tokens), torch.from_numpy(lengths))
        # The last column takes the places that the catalogue lacks.
        own_place = np.full((len(cuts), listed + 1), -1, np.int32)
        query, known = np.nonzero(history.first[window] < cuts[:, None])
        own_place[query, distinct[known]] = history.own_place[window, known]
        allowed = filters.allows(batch.here[window], places.position[:listed], places.category[:listed])
        if batch.excluded is not None:
            allowed &= ~np.isin(np.arange(listed), batch.excluded[window])
        allowed = allowed & ~(filters.new_only & (own_place[:, :-1] >= 0))
        logits = logits.masked_fill(torch.from_numpy(~allowed), -torch.inf)
        best = logits.topk(min(k, listed)).indices.numpy()
        score = np.where(along(allowed, best), along(logits.softmax(1).numpy(), best), np.nan)
        own_place = along(own_place, best)
        return Ranking(best, own_place, score, np.where(own_place < 0, "somewhere new", "visited before"))

    def save(self, folder: Path) -> None:
        storage.write_arrays(folder / FILE, self.network.state_dict())

    @classmethod
    def load(cls, folder: Path) -> Self:
        weights = storage.Tensors(storage.read_arrays(folder / FILE))
        with storage.reading(folder / FILE):
            network = SasRec(len(weights["places.weight"]) - 1)
            network.load_state_dict(dict(weights))
        return cls(network)
