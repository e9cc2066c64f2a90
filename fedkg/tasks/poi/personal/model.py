"""A silo's personal next-place model."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.ids import lacking_history, match_ids
from fedkg.tables.names import shown
from fedkg.tables.options import ReadOptions
from fedkg.task.model import Model
from fedkg.task.result import Result
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.places import position_km
from fedkg.tasks.poi.data.check_ins import CheckIns, Requests
from fedkg.tasks.poi.data.reading import read_requests
from fedkg.tasks.poi.data.tables import read
from fedkg.tasks.poi.personal import storage
from fedkg.tasks.poi.personal.answering import Questions, Ranker, answer, ends_before
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg.tasks.poi.personal.evaluation import Validation
from fedkg.tasks.poi.personal.feature_store import FeatureStore

if TYPE_CHECKING:
    from torch import Tensor

_log = logging.getLogger(__name__)
_UNFILTERED = CandidateFilter()


class Suggestion(NamedTuple):
    poi_id: str
    score: float
    reason: str
    new: bool
    """Whether the place is missing from the part of the user's history that was read."""


class Answers(NamedTuple):
    """The fields of `Suggestion` as columns: the first request's places, then the second's, and so on."""

    sizes: Array
    """How many places each request has."""
    poi_id: Array
    score: Array
    reason: Array
    new: Array

    @property
    def rank(self) -> Array:
        before: Array = np.repeat(np.cumsum(self.sizes) - self.sizes, self.sizes)
        return np.arange(1, len(before) + 1) - before

    def by_request(self) -> list[list[Suggestion]]:
        flat = list(map(Suggestion, *(column.tolist() for column in self[1:])))
        return [flat[begin:end] for begin, end in pairwise([0, *np.cumsum(self.sizes).tolist()])]


@dataclass(frozen=True, eq=False, repr=False)
class Recommendations(Result):
    """One row for each request and rank. `to_pandas`, `to_polars` and `to_csv` always include `reason`."""

    requests: Requests
    answers: Answers
    without_history: tuple[str, ...] = ()
    """The users with a request before any check-in of theirs. It got the popular places."""

    @cached_property
    def places(self) -> Sequence[Sequence[Suggestion]]:
        """For each request, best first."""
        return self.answers.by_request()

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
        return {
            "user_id": self._per_row(self.requests.user_id),
            "timestamp": self._per_row(self.requests.timestamp),
            "rank": self.answers.rank,
            "poi_id": self.answers.poi_id,
            "score": self.answers.score.round(6),
            "reason": self.answers.reason,
        }

    def _per_row(self, per_request: Array) -> Array:
        return np.repeat(per_request, self.answers.sizes)


@dataclass(frozen=True, eq=False, repr=False)
class PlaceModel(Model):
    """A silo's personal next-place model, from `fedkg.simulate` or `fedkg.load`."""

    feature_store: FeatureStore
    ranker: Ranker
    generator: Mapping[str, "Tensor"] = field(default_factory=dict)
    """The last shared generator, if there was one."""
    validation: Validation = field(default_factory=dict)
    """Each recommender's accuracy on the silo's latest check-ins."""

    @property
    def catalog(self) -> Catalog:
        return self.feature_store.own_places.catalog

    def recommend(
        self,
        history: Any,
        requests: Any,
        k: int = 10,
        options: ReadOptions | None = None,
        *,
        new_only: bool = False,
        radius_km: float | None = None,
        categories: Sequence[str] | None = None,
    ) -> Recommendations:
        """Rank the next places for each request, from that user's check-ins strictly before its time.

        Args:
            history: Check-ins, as a file's path or a pandas or Polars frame.
            requests: `user_id` and `timestamp`, in any of the same forms. `latitude` and `longitude` may say
                where the user is; by default, at their last check-in.
            k: How many distinct places each request gets. There are fewer only if no more pass the filters.
            options: How to read both tables, where their columns or formats need it.
            new_only: Only places that the user has not visited.
            radius_km: Only places within this distance of the user.
            categories: Only places of these categories, in any letter case.
        """
        model = self.current()
        places = len(model.feature_store.own_places.places)
        if not 1 <= k <= places:
            raise InputError(f"k must lie between 1 and the model's {places:,} places, not {k}")
        filters = model.filters(new_only=new_only, radius_km=radius_km, categories=categories)
        table = history if isinstance(history, CheckIns) else read(history, options)
        asked = requests if isinstance(requests, Requests) else read_requests(requests, options)
        users = list(dict.fromkeys(asked.user_id))
        present = [user for user in users if not (model.erasures and model.erasures.contains(user))]
        aliases = match_ids(present, table.users)
        known_as = [aliases.get(user, user) for user in asked.user_id]
        questions = model.questions(
            table, known_as, asked.time, asked.utc_offset, asked.latitude, asked.longitude
        )
        lacking = set(asked.user_id[questions.begin == questions.end])
        unknown = tuple(user for user in users if user in lacking)
        result = Recommendations(asked, model.answer(table, questions, k, filters), unknown)
        if unknown:
            _log.warning("%s; they get the most popular places", result.history_note())
        return result

    def filters(
        self, *, new_only: bool, radius_km: float | None, categories: Sequence[str] | None
    ) -> CandidateFilter:
        if radius_km is not None and not radius_km > 0:
            raise InputError(f"the radius must be over 0 km, not {radius_km}")
        if categories is None:
            return CandidateFilter(new_only=new_only, radius_km=radius_km)
        if not (names := [categories] if isinstance(categories, str) else categories):
            raise InputError("categories is empty; leave it out to allow every category")
        numbers = self.feature_store.own_places.category_numbers
        for name in names:
            if name.casefold() not in numbers:
                raise InputError(f"no place has the category {shown(name)}")
        chosen = sorted({number for name in names for number in numbers[name.casefold()]})
        return CandidateFilter(new_only=new_only, radius_km=radius_km, categories=tuple(chosen))

    def questions(
        self,
        table: CheckIns,
        users: Sequence[str],
        time: Array,
        utc_offset: Array,
        latitude: Array,
        longitude: Array,
        names: Sequence[str] | None = None,
    ) -> Questions:
        """Finds each request's history in the table, under `names` or else the user's id.

        A user who is forgotten has none.
        """
        forgotten = self.erasures.contains if self.erasures else lambda _: False
        asked = list(zip(users, names or users, strict=True))
        rows = {(user, name): (0, 0) if forgotten(user) else table.rows_of(name) for user, name in set(asked)}
        begin, end = np.array([rows[each] for each in asked], np.int64).reshape(-1, 2).T
        here = np.where(np.isnan(latitude + longitude)[:, None], np.nan, position_km(latitude, longitude))
        return Questions(
            np.array(users, object), begin, ends_before(table, begin, end, time), time, utc_offset, here
        )

    def answer(
        self, table: CheckIns, asked: Questions, k: int, filters: CandidateFilter = _UNFILTERED
    ) -> Answers:
        """Up to `k` places for each question. `recommend` and the HTTP route call this."""
        ranking = answer(self.feature_store, self.ranker, table, asked, k, filters)
        found = np.isfinite(ranking.score)
        place, own_place, score, reason = (column[found] for column in ranking)
        poi_id, new = self.feature_store.own_places.names[place], own_place < 0
        poi_id[~new] = table.place_ids[own_place[~new]]
        return Answers(found.sum(1), poi_id, score, reason, new)

    def suggest(
        self,
        table: CheckIns,
        user_id: str,
        time: Array,
        utc_offset: Array,
        k: int,
        filters: CandidateFilter = _UNFILTERED,
    ) -> list[list[Suggestion]]:
        """One user's answers. Times are seconds since 1970. An offset of NaN is the last check-in's."""
        nowhere = np.full(len(time), np.nan)
        asked = self.questions(table, [user_id] * len(time), time, utc_offset, nowhere, nowhere)
        return self.answer(table, asked, k, filters).by_request()

    def ranks(self, table: CheckIns, rows: Array, filters: CandidateFilter = _UNFILTERED) -> Array:
        """Where each of these check-ins' places would have been among ten recommendations, or infinity."""
        answers = self.answer(table, Questions.at_rows(table, rows), 10, filters)
        request = np.repeat(np.arange(len(rows)), answers.sizes)
        hit, ranks = answers.poi_id == table.place_ids[table.place[rows]][request], np.full(len(rows), np.inf)
        ranks[request[hit]] = answers.rank[hit]
        return ranks

    def without(self, forgotten: Callable[[str], bool]) -> Self:
        return replace(self, feature_store=self.feature_store.without(forgotten))

    def write(self, folder: Path) -> None:
        storage.write_store(folder, self.feature_store, self.validation)
        storage.write_arrays(folder / storage.GENERATOR, self.generator)
        self.ranker.save(folder)

    @classmethod
    def load(cls, folder: Path, ranker: Ranker) -> Self:
        store, validation = storage.read_store(folder)
        return cls(
            store, ranker, storage.Tensors(storage.read_arrays(folder / storage.GENERATOR)), validation
        )
