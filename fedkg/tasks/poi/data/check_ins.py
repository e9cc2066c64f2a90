"""One silo's check-ins, in memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedkg.tables.arrays import Texts, drop_unused, group_starts, number_texts, owners
from fedkg.tables.options import ReadOptions
from fedkg.tables.stats import ReadStats

if TYPE_CHECKING:
    from fedkg.tasks.poi.common.catalog import Catalog


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckIns:
    """Rows sorted by user, time and place id. User `i` has the rows from `starts[i]` up to `starts[i + 1]`.

    `place` and `category` are silo-wide codes, so nothing that is released may read them.
    """

    users: Texts
    starts: NDArray[np.int64]
    time: NDArray[np.int64]
    """Seconds since 1970, UTC."""
    utc_offset: NDArray[np.float32]
    """Seconds by which the local clock was ahead of UTC, or NaN."""
    place: NDArray[np.int32]
    latitude: NDArray[np.float64]
    """The row's own, or NaN."""
    longitude: NDArray[np.float64]
    category: NDArray[np.int32]
    """An index into `categories`, or -1."""
    place_ids: Texts
    categories: tuple[str, ...]
    options: ReadOptions = field(default_factory=ReadOptions)
    stats: ReadStats = field(default_factory=ReadStats)

    def __len__(self) -> int:
        return len(self.time)

    @property
    def user(self) -> NDArray[np.int32]:
        """Each row's index into `users`."""
        return owners(self.starts)

    @property
    def first_visits(self) -> NDArray[np.bool_]:
        """Marks each user's first check-in at each place."""
        first = np.zeros(len(self), bool)
        first[np.unique(self.user * np.int64(len(self.place_ids)) + self.place, return_index=True)[1]] = True
        return first

    @property
    def category_names(self) -> Texts:
        """Each row's category, or the empty text."""
        return np.array([*self.categories, ""], object)[self.category]

    @classmethod
    def from_rows(
        cls,
        user_id: Iterable[Any],
        poi_id: Iterable[Any],
        time: ArrayLike,
        latitude: ArrayLike,
        longitude: ArrayLike,
        utc_offset: ArrayLike | None = None,
        category: Iterable[str | None] | None = None,
    ) -> CheckIns:
        """Build a table from columns in any row order."""
        users, user = number_texts(user_id)
        place_ids, place = number_texts(poi_id)
        seconds = np.asarray(time, np.int64)
        order = np.lexsort((place, seconds, user))
        labels = [""] * len(user) if category is None else [each or "" for each in category]
        # The empty text sorts first, which makes it -1.
        categories, codes = number_texts(["", *labels])
        offsets = np.asarray(np.nan if utc_offset is None else utc_offset, np.float32)
        return cls(
            users=users,
            starts=group_starts(user, len(users))[1],
            time=seconds[order],
            utc_offset=np.broadcast_to(offsets, len(user))[order],
            place=place[order],
            latitude=np.asarray(latitude, np.float64)[order],
            longitude=np.asarray(longitude, np.float64)[order],
            category=codes[1:][order] - 1,
            place_ids=place_ids,
            categories=tuple(categories[1:]),
            stats=ReadStats(len(user)),
        )

    @classmethod
    def concatenate(cls, tables: Iterable[CheckIns]) -> CheckIns:
        """All the tables' rows. Equal ids mean the same user or place."""
        columns = [
            (
                table.users[table.user],
                table.place_ids[table.place],
                table.time,
                table.latitude,
                table.longitude,
                table.utc_offset,
                table.category_names,
            )
            for table in tables
        ]
        return cls.from_rows(*map(np.concatenate, zip(*columns, strict=True)))

    def rows_of(self, user_id: str) -> tuple[int, int]:
        """Where the user's rows begin and end. They are the same for a user who has none."""
        user = bisect_left(self.users, user_id)
        present = user < len(self.users) and self.users[user] == user_id
        return (int(self.starts[user]), int(self.starts[user + 1])) if present else (0, 0)

    def select(self, keep: NDArray[np.bool_]) -> CheckIns:
        """The rows where `keep` is true. Users left with none go; place and category codes stay."""
        present, starts = group_starts(self.user[keep], len(self.users))
        return replace(
            self,
            users=self.users[present],
            starts=starts,
            time=self.time[keep],
            utc_offset=self.utc_offset[keep],
            place=self.place[keep],
            latitude=self.latitude[keep],
            longitude=self.longitude[keep],
            category=self.category[keep],
        )

    def compact(self) -> CheckIns:
        """The same rows, with no trace of the places and categories that none of them has."""
        place_ids, place = drop_unused(self.place_ids, self.place)
        categories, category = drop_unused(np.array(self.categories, object), self.category)
        return replace(
            self, place_ids=place_ids, place=place, categories=tuple(categories), category=category
        )

    def match(self, catalog: Catalog) -> NDArray[np.int32]:
        """`catalog.match` for every row."""
        by_id = catalog.find(self.place_ids)[self.place]
        return catalog.fill_by_position(by_id, self.latitude, self.longitude)

    def located_by(self, catalog: Catalog) -> CheckIns:
        """The same rows, where those without coordinates have their place's in the catalogue."""
        listed = catalog.find(self.place_ids)[self.place]
        fill = np.isnan(self.latitude) & (listed >= 0)
        return replace(
            self,
            latitude=np.where(fill, catalog.latitude[listed], self.latitude),
            longitude=np.where(fill, catalog.longitude[listed], self.longitude),
        )

    def columns(self) -> dict[str, Any]:
        """The table as `write_csv` takes it and the reader reads it."""
        columns = {
            "user_id": self.users[self.user],
            "poi_id": self.place_ids[self.place],
            "timestamp": np.datetime_as_string(self.time.astype("datetime64[s]"), timezone="UTC"),
            "latitude": self.latitude,
            "longitude": self.longitude,
        }
        if self.categories:
            columns["category"] = self.category_names
        if not np.isnan(self.utc_offset).all():
            columns["tz_offset_min"] = self.utc_offset / 60
        return columns


@dataclass(frozen=True, eq=False, kw_only=True)
class Requests:
    """Who wants a recommendation and when, in the order given."""

    user_id: Texts
    timestamp: Texts
    """As it was written."""
    time: NDArray[np.int64]
    utc_offset: NDArray[np.float32]
    latitude: NDArray[np.float64]
    """Where the user is, or NaN for the place of their last check-in."""
    longitude: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.time)
