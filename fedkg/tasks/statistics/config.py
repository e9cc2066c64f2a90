"""The settings of a statistics job: its queries. Groups, ranges and bounds come from here alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from fedkg.service.settings import Settings
from fedkg.tables.names import key
from fedkg.task.base import ColumnKind
from fedkg.task.tabular.columns import Bound, Label, SharedColumn

MAX_QUERIES = 32
MAX_CELLS = 100_000
MAX_BINS = 1_000
# A silo reads no job over 64 KiB.
MAX_SETTINGS_BYTES = 60_000

Measure = Literal["users", "rows", "sum", "mean", "histogram", "quantiles"]
Part = Literal["hour", "weekday", "day", "month", "quarter"]

_NARROWEST_RANGE = 1e-15
_DEFAULT_BINS = {"histogram": 10, "quantiles": 32}
_PART_LABELS = {
    "hour": tuple(map(str, range(24))),
    "weekday": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"),
    "day": tuple(map(str, range(1, 32))),
    "month": tuple(map(str, range(1, 13))),
    "quarter": ("Q1", "Q2", "Q3", "Q4"),
}


def _check_rising(name: str, edges: Sequence[Any]) -> None:
    if any(left >= right for left, right in pairwise(edges)):
        raise ValueError(f"the edges of {name!r} must rise")


def number_text(number: float) -> str:
    return f"{number:.12g}"


class Bins(SharedColumn):
    """A number's range, cut into `bins` equal parts or at `edges`. The last bin includes `high`."""

    kind: Literal["number"] = "number"
    low: Bound
    high: Bound
    bins: int | None = Field(default=None, ge=1, le=MAX_BINS)
    edges: tuple[Bound, ...] | None = Field(default=None, min_length=2, max_length=MAX_BINS + 1)

    @model_validator(mode="before")
    @classmethod
    def _range_from_edges(cls, given: Any) -> Any:
        edges = given.get("edges") if isinstance(given, Mapping) else None
        return (
            {"low": edges[0], "high": edges[-1], **given} if edges and isinstance(edges, Sequence) else given
        )

    @model_validator(mode="after")
    def _check_edges(self) -> Self:
        if self.high - self.low < _NARROWEST_RANGE:
            raise ValueError(f"the range of {self.name!r} is narrower than {_NARROWEST_RANGE}")
        if self.edges and (self.bins or (self.edges[0], self.edges[-1]) != (self.low, self.high)):
            raise ValueError(f"give {self.name!r} either edges, or low, high and bins")
        _check_rising(self.name, self.boundaries())
        return self

    def boundaries(self, default_bins: int = 1) -> tuple[float, ...]:
        """Rounded to the digits that labels show, so that 0.3 falls into the bin that starts at 0.3."""
        bins, span = self.bins or default_bins, self.high - self.low
        digits = 11 - math.floor(math.log10(max(-self.low, self.high)))
        inner = (round(self.low + span * part / bins, digits) + 0.0 for part in range(1, bins))
        return self.edges or (self.low, *inner, self.high)

    @property
    def title(self) -> str:
        return self.name

    @property
    def labels(self) -> tuple[str, ...]:
        return bin_labels(self.boundaries())


def bin_labels(edges: Sequence[float]) -> tuple[str, ...]:
    *inner, last = (f"[{number_text(left)}, {number_text(right)}" for left, right in pairwise(edges))
    return (*(f"{each})" for each in inner), f"{last}]")


class Values(SharedColumn):
    """One group for each listed value."""

    kind: Literal["text"] = "text"

    @model_validator(mode="after")
    def _check_listed(self) -> Self:
        if not self.values:
            raise ValueError(f"list the values of {self.name!r}; groups never come from the data")
        return self

    @property
    def title(self) -> str:
        return self.name

    @property
    def labels(self) -> tuple[str, ...]:
        return self.values


class Time(Settings):
    """A part of the local time, or the spans from each date in `edges` up to the next."""

    name: Label
    kind: Literal["time"] = "time"
    part: Part | None = None
    edges: tuple[date, ...] | None = Field(default=None, min_length=2, max_length=MAX_BINS + 1)

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.part is None) == (self.edges is None):
            raise ValueError(f"give {self.name!r} either a part ({', '.join(_PART_LABELS)}) or edges")
        _check_rising(self.name, self.edges or ())
        return self

    @property
    def title(self) -> str:
        return self.part or self.name

    @property
    def labels(self) -> tuple[str, ...]:
        if self.part:
            return _PART_LABELS[self.part]
        return tuple(f"[{left}, {right})" for left, right in pairwise(self.edges or ()))


class Box(Settings):
    """Each range includes its start, and not its end."""

    latitude: tuple[float, float]
    longitude: tuple[float, float]

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        (south, north), (west, east) = self.latitude, self.longitude
        if not (-90 <= south < north <= 90 and -180 <= west < east <= 180):
            raise ValueError("write latitude = [south, north] and longitude = [west, east], in degrees")
        return self


class Areas(Settings):
    """Named boxes in the columns `latitude` and `longitude`. A row is in the first that holds it."""

    name: Label
    kind: Literal["area"] = "area"
    areas: dict[Label, Box] = Field(min_length=1, max_length=500)

    @property
    def title(self) -> str:
        return self.name

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.areas)


def _kind_of(group: Any) -> Any:
    if not isinstance(group, Mapping):
        return getattr(group, "kind", None)
    implied = {"values": "text", "part": "time", "areas": "area", "bins": "number", "edges": "number"}
    return group.get("kind") or next((kind for field, kind in implied.items() if field in group), None)


Grouping = Annotated[
    Annotated[Bins, Tag("number")]
    | Annotated[Values, Tag("text")]
    | Annotated[Time, Tag("time")]
    | Annotated[Areas, Tag("area")],
    Discriminator(
        _kind_of,
        custom_error_type="grouping",
        custom_error_message="a group is a table with a name, and values, bins, edges, part or areas",
    ),
]


class Query(Settings):
    name: Label
    measure: Measure
    of: Bins | None = None
    """The measured column. Values outside its range count as the nearer end."""
    by: tuple[Grouping, ...] = Field(default=(), max_length=4)
    quantiles: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field(default=(), max_length=20)
    max_groups: int | None = Field(default=None, ge=1, le=MAX_CELLS)
    """A unit counts in full if it has rows in at most this many groups..."""
    max_rows: int | None = Field(default=None, ge=1, le=100_000)
    """...and at most this many rows in each."""
    weight: float = Field(default=1, ge=0.01, le=100)
    """The query's claim on the job's mu², relative to the other queries."""

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if fault := next(self._faults(), None):
            raise ValueError(f"the query {self.name!r} {fault}")
        return self

    def _faults(self) -> Iterator[str]:
        if self.measure in ("users", "rows") and self.of:
            yield f"counts {self.measure}, so it takes no `of`"
        if self.measure not in ("users", "rows") and not self.of:
            yield 'needs a column and its range, as in of = {name = "basket", low = 0, high = 200}'
        if self.of and self.measure not in _DEFAULT_BINS and (self.of.bins or self.of.edges):
            yield f"takes a {self.measure}, so `of` has no bins; to group by bins, use `by`"
        if self.measure == "quantiles" and not self.quantiles:
            yield "needs its levels, as in quantiles = [0.5, 0.9]"
        if self.measure != "quantiles" and self.quantiles:
            yield 'lists quantiles, so its measure must be "quantiles"'
        if self.by and not self.max_groups:
            yield "needs max_groups: in how many groups one user counts in full"
        if self.measure != "users" and not self.max_rows:
            yield "needs max_rows: how many of one user's rows count in full in each group"
        if self.measure == "users" and self.max_rows:
            yield "counts each user once in a group, so it takes no max_rows"
        for group in self.by:
            if isinstance(group, Bins) and not (group.bins or group.edges):
                yield f"groups by {group.name!r}, which needs bins or edges"
            if [each.title for each in self.by].count(group.title) > 1:
                yield f"groups by {group.title!r} twice"
        if self.of:
            _check_rising(self.of.name, self.edges)

    @property
    def groups(self) -> int:
        return math.prod(len(group.labels) for group in self.by)

    @property
    def edges(self) -> tuple[float, ...]:
        """Of the measured column's bins. A sum and a mean have only the range's ends."""
        return self.of.boundaries(_DEFAULT_BINS.get(self.measure, 1)) if self.of else ()

    @property
    def width(self) -> int:
        """How many totals are released for each group."""
        return 2 if self.measure == "mean" else max(len(self.edges) - 1, 1)

    @property
    def is_ratio(self) -> bool:
        return self.measure in ("mean", "quantiles")

    @property
    def full_groups(self) -> int:
        return min(self.max_groups or 1, self.groups)

    @property
    def bound(self) -> float:
        """The largest L2 norm of one unit's totals."""
        largest = max(-self.of.low, self.of.high) if self.of and self.measure == "sum" else 1
        return (self.max_rows or 1) * math.sqrt(self.full_groups) * largest

    @property
    def columns(self) -> list[tuple[str, ColumnKind]]:
        """What it reads from a silo's table."""
        wanted: list[tuple[str, ColumnKind]] = []
        for each in [*self.by, self.of] if self.of else self.by:
            if isinstance(each, Areas):
                wanted += [("latitude", "number"), ("longitude", "number")]
            else:
                wanted.append((each.name, each.kind))
        return wanted


class StatisticsSettings(Settings):
    queries: tuple[Query, ...] = Field(
        default_factory=lambda: (Query(name="users", measure="users"),), min_length=1, max_length=MAX_QUERIES
    )

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        names = [key(query.name) or query.name for query in self.queries]
        if repeated := next(
            (q.name for q, n in zip(self.queries, names, strict=True) if names.count(n) > 1), ""
        ):
            raise ValueError(f"two queries are named {repeated!r}")
        cells = {query.name: query.groups * max(query.width, len(query.quantiles)) for query in self.queries}
        if sum(cells.values()) > MAX_CELLS:
            largest = max(cells, key=cells.__getitem__)
            raise ValueError(
                f"the queries have {sum(cells.values()):,} cells (groups times bins), "
                f"of which {largest!r} has {cells[largest]:,}; the limit is {MAX_CELLS:,}"
            )
        if len(self.model_dump_json().encode()) > MAX_SETTINGS_BYTES:
            raise ValueError(
                f"the queries take over {MAX_SETTINGS_BYTES:,} bytes; list fewer values or edges"
            )
        return self

    @property
    def columns(self) -> list[tuple[str, ColumnKind]]:
        return list(dict.fromkeys(column for query in self.queries for column in query.columns))
