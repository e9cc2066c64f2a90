"""A silo's personal next-place model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.task.model import Model
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array, windows
from fedkg.tasks.poi.data import tables as data
from fedkg.tasks.poi.data.check_ins import CheckIns, Requests
from fedkg.tasks.poi.data.reading import read_requests
from fedkg.tasks.poi.personal import storage
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter, Pick, search
from fedkg.tasks.poi.personal.feature_store import FeatureStore


class Ranker(Protocol):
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
        """Up to `k` distinct places for each time, best first. Every time has a row before it."""

    def save(self, folder: Path) -> None: ...


class Suggestion(NamedTuple):
    poi_id: str
    score: float
    reason: str
    new: bool
    """Whether the place is missing from the part of the user's history that was read."""


@dataclass(frozen=True)
class Recommendations:
    requests: Requests
    places: Sequence[Sequence[Suggestion]]
    """For each request, best first."""

    def columns(self, reasons: bool = False) -> dict[str, list[Any]]:
        """One row for each request and rank, as `pandas.DataFrame` and `polars.DataFrame` take them."""
        counts = [len(each) for each in self.places]
        flat = [place for each in self.places for place in each]
        columns = {
            "user_id": np.repeat(self.requests.user_id, counts).tolist(),
            "timestamp": np.repeat(self.requests.timestamp, counts).tolist(),
            "rank": [rank + 1 for count in counts for rank in range(count)],
            "poi_id": [place.poi_id for place in flat],
            "score": [round(place.score, 6) for place in flat],
        }
        return columns | {"reason": [place.reason for place in flat]} if reasons else columns


@dataclass(frozen=True, eq=False, repr=False)
class PlaceModel(Model):
    knowledge: FeatureStore
    ranker: Ranker
    generator: Mapping[str, Tensor] = field(default_factory=dict)
    """The last shared generator, if there was one."""
    validation: storage.Validation = field(default_factory=dict)
    """By recommender, `evaluation.score` on the silo's latest check-ins."""

    @property
    def catalog(self) -> Catalog:
        return self.knowledge.own_places.catalog

    def recommend(
        self, history: Any, requests: Any, k: int = 10, options: ReadOptions | None = None
    ) -> Recommendations:
        """`k` distinct places for each request (user_id, timestamp), from that user's earlier check-ins.

        Both tables are files, or pandas or Polars frames.
        """
        places = len(self.knowledge.own_places.places)
        if not 1 <= k <= places:
            raise InputError(f"k must lie between 1 and the model's {places:,} places, not {k}")
        table = history if isinstance(history, CheckIns) else data.read(history, options)
        asked = requests if isinstance(requests, Requests) else read_requests(requests, options)
        by_user: dict[str, list[int]] = {}
        for request, user_id in enumerate(asked.user_id):
            by_user.setdefault(user_id, []).append(request)
        answers: dict[int, list[Suggestion]] = {}
        for user_id, own in by_user.items():
            found = self.suggest(table, user_id, asked.time[own], asked.utc_offset[own], k)
            answers.update(zip(own, found, strict=True))
        return Recommendations(asked, [answers[request] for request in range(len(asked))])

    def suggest(
        self,
        table: CheckIns,
        user_id: str,
        time: Array,
        utc_offset: Array,
        k: int,
        wish: CandidateFilter | None = None,
    ) -> list[list[Suggestion]]:
        """One user's answers. They have fewer than `k` places only if no more fit the wish."""
        picks: list[list[Pick]] = [[] for _ in time]
        for rows, some in windows(self.knowledge.own_places.rows_of(table, user_id), time):
            ranked = self.ranker.rank(self.knowledge, user_id, rows, time[some], utc_offset[some], k, wish)
            for request, found in zip(some, ranked, strict=True):
                picks[request] = found
        names = self.knowledge.own_places.names
        return [
            [
                Suggestion(names[place] if own < 0 else table.place_ids[own], score, reason, own < 0)
                for place, own, score, reason in self._filled(found, k, wish or CandidateFilter())
            ]
            for found in picks
        ]

    def _filled(self, picks: list[Pick], k: int, wish: CandidateFilter) -> list[Pick]:
        """Popular places make up the number, and are all that a user with no history gets."""
        if len(picks) == k:
            return picks
        taken = {pick.place for pick in picks}
        reason = "popular" if wish.here is None else "popular nearby"
        places, shares = search(self.knowledge.world, wish, k + len(picks))
        more = zip(places.tolist(), (shares * (not picks)).tolist(), strict=True)
        return [*picks, *(Pick(place, -1, share, reason) for place, share in more if place not in taken)][:k]

    def write(self, folder: Path) -> None:
        storage.write_knowledge(folder, self.knowledge, self.validation)
        storage.write_tensors(folder / storage.GENERATOR, self.generator)
        self.ranker.save(folder)

    @classmethod
    def load(cls, folder: Path, ranker: Ranker) -> Self:
        knowledge, validation = storage.read_knowledge(folder)
        return cls(knowledge, ranker, storage.read_tensors(folder / storage.GENERATOR), validation)
