"""A silo's personal next-place model."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from fedkg.errors import InputError
from fedkg.tables.ids import lacking_history, match_ids
from fedkg.tables.options import ReadOptions
from fedkg.task.model import Model
from fedkg.task.result import Result
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array, windows
from fedkg.tasks.poi.data.check_ins import CheckIns, Requests
from fedkg.tasks.poi.data.reading import read_requests
from fedkg.tasks.poi.data.tables import read
from fedkg.tasks.poi.personal import storage
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter, RankedPlace, search
from fedkg.tasks.poi.personal.evaluation import Validation
from fedkg.tasks.poi.personal.feature_store import FeatureStore, UserRequest

_log = logging.getLogger(__name__)


class Ranker(Protocol):
    def rank(
        self, store: FeatureStore, request: UserRequest, k: int, filters: CandidateFilter | None
    ) -> list[list[RankedPlace]]:
        """Up to `k` distinct places for each of the request's times, best first."""

    def save(self, folder: Path) -> None: ...


class Suggestion(NamedTuple):
    poi_id: str
    score: float
    reason: str
    new: bool
    """Whether the place is missing from the part of the user's history that was read."""


@dataclass(frozen=True, repr=False)
class Recommendations(Result):
    """One row for each request and rank. `to_pandas`, `to_polars` and `to_csv` always include `reason`."""

    requests: Requests
    places: Sequence[Sequence[Suggestion]]
    """For each request, best first."""
    without_history: tuple[str, ...] = ()
    """The users with a request before any check-in of theirs. It got the popular places."""

    def history_note(self) -> str:
        return lacking_history(self.without_history, len(set(self.requests.user_id)), "users")

    def columns(self, reasons: bool = False) -> dict[str, list[Any]]:
        """`user_id`, `timestamp` as it was given, `rank`, `poi_id` and `score`, as lists.

        Args:
            reasons: Add the column `reason`.
        """
        return {name: array.tolist() for name, array in self._table().items() if reasons or name != "reason"}

    def dates(self) -> dict[str, Array]:
        return {"timestamp": self._per_row(self.requests.time).astype("datetime64[s]")}

    def _table(self) -> dict[str, Array]:
        flat = [place for each in self.places for place in each]
        return {
            "user_id": self._per_row(self.requests.user_id),
            "timestamp": self._per_row(self.requests.timestamp),
            "rank": np.array([rank + 1 for each in self.places for rank in range(len(each))], int),
            "poi_id": np.array([place.poi_id for place in flat], object),
            "score": np.array([round(place.score, 6) for place in flat], float),
            "reason": np.array([place.reason for place in flat], object),
        }

    def _per_row(self, per_request: Array) -> Array:
        return np.repeat(per_request, np.array([len(each) for each in self.places], int))


@dataclass(frozen=True, eq=False, repr=False)
class PlaceModel(Model):
    """A silo's personal next-place model, from `fedkg.simulate` or `fedkg.load`."""

    feature_store: FeatureStore
    ranker: Ranker
    generator: Mapping[str, Tensor] = field(default_factory=dict)
    """The last shared generator, if there was one."""
    validation: Validation = field(default_factory=dict)
    """Each recommender's accuracy on the silo's latest check-ins."""

    @property
    def catalog(self) -> Catalog:
        return self.feature_store.own_places.catalog

    def recommend(
        self, history: Any, requests: Any, k: int = 10, options: ReadOptions | None = None
    ) -> Recommendations:
        """Rank the next places for each request, from that user's check-ins strictly before its time.

        Args:
            history: Check-ins, as a file's path or a pandas or Polars frame.
            requests: `user_id` and `timestamp`, in any of the same forms.
            k: How many distinct places each request gets.
            options: How to read both tables, where their columns or formats need it.
        """
        model = self.current()
        places = len(model.feature_store.own_places.places)
        if not 1 <= k <= places:
            raise InputError(f"k must lie between 1 and the model's {places:,} places, not {k}")
        table = history if isinstance(history, CheckIns) else read(history, options)
        asked = requests if isinstance(requests, Requests) else read_requests(requests, options)
        by_user: dict[str, list[int]] = {}
        for request, user_id in enumerate(asked.user_id):
            by_user.setdefault(user_id, []).append(request)
        answers: dict[int, list[Suggestion]] = {}
        present = [user for user in by_user if not (model.erasures and model.erasures.contains(user))]
        aliases = match_ids(present, table.users)
        first_seen = dict(zip(table.users, table.time[table.starts[:-1]].tolist(), strict=True))
        unknown = []
        for user_id, own in by_user.items():
            known_as = aliases.get(user_id, user_id)
            forgotten = model.erasures and model.erasures.contains(known_as)
            if forgotten or first_seen.get(known_as, np.inf) >= asked.time[own].min():
                unknown.append(user_id)
            found = model.suggest(table, known_as, asked.time[own], asked.utc_offset[own], k)
            answers.update(zip(own, found, strict=True))
        result = Recommendations(asked, [answers[request] for request in range(len(asked))], tuple(unknown))
        if unknown:
            _log.warning("%s; they get the most popular places", result.history_note())
        return result

    def suggest(
        self,
        table: CheckIns,
        user_id: str,
        time: Array,
        utc_offset: Array,
        k: int,
        filters: CandidateFilter | None = None,
    ) -> list[list[Suggestion]]:
        """One user's answers from a table that is already read. `recommend` and the HTTP route call this.

        Args:
            table: Check-ins, among which are the user's.
            user_id: Whose places to rank.
            time: The times to rank for, in seconds since 1970 in UTC.
            utc_offset: Each time's local offset in seconds, or NaN for that of the last check-in.
            k: Places for each time. There are fewer only if no more pass the filters.
            filters: Limits on the places' distance, category or novelty.
        """
        store, names = self.feature_store, self.feature_store.own_places.names
        ranked: dict[int, list[RankedPlace]] = {}
        for rows, some in windows(self.history_of(table, user_id), time):
            request = UserRequest(user_id, rows, time[some], utc_offset[some])
            ranked.update(zip(some, self.ranker.rank(store, request, k, filters), strict=True))
        return [
            [
                Suggestion(names[place] if own < 0 else table.place_ids[own], score, reason, own < 0)
                for place, own, score, reason in self._padded(ranked.get(query, []), k, filters)
            ]
            for query in range(len(time))
        ]

    def history_of(self, table: CheckIns, user_id: str) -> dict[str, Array]:
        """The user's rows, or none if the user has been forgotten."""
        rows = self.feature_store.own_places.rows_of(table, user_id)
        forgotten = self.erasures and self.erasures.contains(user_id)
        return {name: column[:0] for name, column in rows.items()} if forgotten else rows

    def without(self, forgotten: Callable[[str], bool]) -> Self:
        return replace(self, feature_store=self.feature_store.without(forgotten))

    def _padded(
        self, ranked: list[RankedPlace], k: int, filters: CandidateFilter | None
    ) -> list[RankedPlace]:
        """Pads to `k` with popular places. They are all that a user with no history gets."""
        if len(ranked) == k:
            return ranked
        taken, filters = {each.place for each in ranked}, filters or CandidateFilter()
        reason = "popular" if filters.here is None else "popular nearby"
        places, scores = search(self.feature_store.place_index, filters, k + len(ranked))
        more = zip(places.tolist(), (scores * (not ranked)).tolist(), strict=True)
        padding = (RankedPlace(place, -1, score, reason) for place, score in more if place not in taken)
        return [*ranked, *padding][:k]

    def write(self, folder: Path) -> None:
        storage.write_store(folder, self.feature_store, self.validation)
        storage.write_tensors(folder / storage.GENERATOR, self.generator)
        self.ranker.save(folder)

    @classmethod
    def load(cls, folder: Path, ranker: Ranker) -> Self:
        store, validation = storage.read_store(folder)
        return cls(store, ranker, storage.read_tensors(folder / storage.GENERATOR), validation)
