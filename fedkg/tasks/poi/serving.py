"""`POST /recommend`: one user's next places."""

import datetime
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, AwareDatetime, Field, model_validator

from fedkg.service.settings import Settings
from fedkg.tables.dates import EARLIEST, LATEST
from fedkg.tasks.poi.common.history import Array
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


def example(model: PlaceModel | None) -> dict[str, Any]:
    """Its place comes from the catalogue, which is public."""
    place = str(model.catalog.ids[0]) if model else "a-place"
    history = [{"poi_id": place, "timestamp": "2025-03-01T12:30:00+01:00"}]
    return {"history": history, "timestamp": "2025-03-01T18:00:00+01:00", "k": 3}


def reads_table(request: Request) -> bool:
    return request.history is None and request.user_id is not None


def answer(model: PlaceModel, table: CheckIns, request: Request) -> Response:
    return answer_many(model, table, [request])[0]


def answer_many(model: PlaceModel, table: CheckIns, requests: Sequence[Request]) -> list[Response]:
    """Requests with the same filters are ranked together. It raises if any of them is at fault."""
    groups: dict[tuple[CandidateFilter, bool], list[int]] = {}
    for number, each in enumerate(requests):
        filters = model.filters(new_only=each.new_only, radius_km=each.radius_km, categories=each.categories)
        groups.setdefault((filters, reads_table(each)), []).append(number)
    responses: dict[int, Response] = {}
    for (filters, from_table), numbers in groups.items():
        alike = [requests[number] for number in numbers]
        responses.update(
            zip(numbers, _answer_alike(model, table if from_table else None, alike, filters), strict=True)
        )
    return [responses[number] for number in range(len(requests))]


def _answer_alike(
    model: PlaceModel, table: CheckIns | None, requests: Sequence[Request], filters: CandidateFilter
) -> list[Response]:
    now, users = datetime.datetime.now(datetime.UTC), [request.user_id or "" for request in requests]
    when = _seconds_and_offsets([request.timestamp or now for request in requests])
    # Two requests of one user may bring different histories, so each history goes under a name of its own.
    names = users if table is not None else [str(number) for number in range(len(requests))]
    table = _table(names, requests) if table is None else table
    asked = model.questions(table, users, *when, *_coordinates(requests), names=names)
    found = model.answer(table, asked, max(request.k for request in requests), filters).by_request()
    return [
        Response.model_validate(
            {"history_rows": rows, "places": [place._asdict() for place in places[: request.k]]}
        )
        for request, rows, places in zip(requests, (asked.end - asked.begin).tolist(), found, strict=True)
    ]


def _seconds_and_offsets(timestamps: Sequence[datetime.datetime]) -> tuple[Array, Array]:
    """Seconds, and the local clock's offset. As in a file, a time in UTC says nothing of the local clock."""
    offsets = [timestamp.utcoffset() for timestamp in timestamps]
    seconds = np.array([timestamp.timestamp() for timestamp in timestamps]).astype(np.int64)
    return seconds, np.array([offset.total_seconds() if offset else np.nan for offset in offsets], np.float32)


def _coordinates(rows: Sequence[Located]) -> tuple[Array, Array]:
    latitude, longitude = np.array([(row.latitude, row.longitude) for row in rows], float).reshape(-1, 2).T
    return latitude, longitude


def _table(names: Sequence[str], requests: Sequence[Request]) -> CheckIns:
    rows = [row for request in requests for row in request.history or ()]
    owners = [name for name, request in zip(names, requests, strict=True) for _ in request.history or ()]
    time, utc_offset = _seconds_and_offsets([row.timestamp for row in rows])
    return CheckIns.from_rows(owners, [row.poi_id for row in rows], time, *_coordinates(rows), utc_offset)
