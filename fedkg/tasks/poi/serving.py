"""`POST /recommend`: one user's next places."""

import datetime
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, AwareDatetime, Field, model_validator

from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.tables.dates import EARLIEST, LATEST
from fedkg.tables.names import shown
from fedkg.tasks.poi.common.history import Array, History
from fedkg.tasks.poi.common.places import position_km
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg.tasks.poi.personal.model import PlaceModel

Text = Annotated[str, Field(min_length=1, max_length=1000)]


def _in_range(timestamp: datetime.datetime) -> datetime.datetime:
    if not EARLIEST <= timestamp.timestamp() < LATEST:
        raise ValueError("a time must lie in the years 1901 to 2199")
    return timestamp


Timestamp = Annotated[AwareDatetime, AfterValidator(_in_range)]


class Located(Settings):
    latitude: float | None = Field(default=None, ge=-90, le=90)
    longitude: float | None = Field(default=None, ge=-180, le=180)

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.latitude is None) != (self.longitude is None):
            raise ValueError("give both latitude and longitude, or neither")
        return self


class CheckIn(Located):
    poi_id: Text
    timestamp: Timestamp


class Request(Located):
    """`latitude` and `longitude` are where the user is now; by default, at their last check-in."""

    user_id: Text | None = None
    history: list[CheckIn] | None = Field(
        default=None, max_length=10_000, description="If left out, the silo's own check-ins of `user_id`."
    )
    timestamp: Timestamp | None = Field(default=None, description="By default, now.")
    k: int = Field(default=10, ge=1, le=1000)
    radius_km: float | None = Field(default=None, gt=0)
    categories: list[Text] | None = Field(default=None, min_length=1, max_length=100)
    new_only: bool = False


class Place(Settings):
    poi_id: str
    score: float = Field(description="The probability of a visit, among the places that were considered.")
    reason: str
    new: bool


class Response(Settings):
    history_rows: int = Field(
        description="Check-ins before the time asked for. With none, popularity decides."
    )
    places: list[Place] = Field(description="Best first. Fewer than k only if no more fit the request.")


def reads_table(request: Request) -> bool:
    return request.history is None and request.user_id is not None


def answer(model: PlaceModel, table: CheckIns, request: Request) -> Response:
    user_id = request.user_id or ""
    if not reads_table(request):
        table = _table(user_id, request.history or [])
    time, utc_offset = _seconds_and_offsets([request.timestamp or datetime.datetime.now(datetime.UTC)])
    rows = model.history_of(table, user_id)
    earlier = {name: column[rows["time"] < time[0]] for name, column in rows.items()}
    (found,) = model.suggest(table, user_id, time, utc_offset, request.k, _filters(model, request, earlier))
    return Response(history_rows=len(earlier["time"]), places=[Place(**place._asdict()) for place in found])


def _seconds_and_offsets(timestamps: Sequence[datetime.datetime]) -> tuple[Array, Array]:
    """Seconds, and the local clock's offset. As in a file, a time in UTC says nothing of the local clock."""
    offsets = [timestamp.utcoffset() for timestamp in timestamps]
    seconds = np.array([timestamp.timestamp() for timestamp in timestamps]).astype(np.int64)
    return seconds, np.array([offset.total_seconds() if offset else np.nan for offset in offsets], np.float32)


def _table(user_id: str, history: Sequence[CheckIn]) -> CheckIns:
    time, utc_offset = _seconds_and_offsets([row.timestamp for row in history])
    latitude, longitude = np.array([(row.latitude, row.longitude) for row in history], float).reshape(-1, 2).T
    ids = [row.poi_id for row in history]
    return CheckIns.from_rows([user_id] * len(ids), ids, time, latitude, longitude, utc_offset)


def _filters(model: PlaceModel, request: Request, rows: dict[str, Array]) -> CandidateFilter | None:
    here = None
    if request.latitude is not None:
        here = position_km(np.array(request.latitude), np.array(request.longitude))
    elif request.radius_km is not None:
        last = History.of(
            {name: column[-1:] for name, column in rows.items()}, model.feature_store.place_index.places
        )
        if not last.position.any():
            raise InputError(
                "radius_km needs latitude and longitude, or a last check-in with a known position"
            )
        here = last.position[0]
    if here is None and request.categories is None and not request.new_only:
        return None
    return CandidateFilter(
        here=here,
        radius_km=request.radius_km,
        categories=None if request.categories is None else _categories(model, request.categories),
        excluded=np.unique(rows["place"]) if request.new_only else None,
    )


def _categories(model: PlaceModel, names: Sequence[str]) -> Array:
    known = np.array([name.casefold() for name in model.feature_store.own_places.categories], object)
    found = {name: np.flatnonzero(known == name.casefold()) for name in names}
    for name, matches in found.items():
        if not len(matches):
            raise InputError(f"no place has the category {shown(name)}")
    return np.concatenate(list(found.values()))
