"""Histories as the generator and the discriminator read them, whether real or synthetic.

Whatever is computed for a row reads only that user's rows.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedkg.task.units import Unit
from fedkg.tasks.poi.common.catalog import Catalog, on_sphere
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.user_features import evaluate
from fedkg.tasks.poi.stgan.spatial_index import SpatialIndex

MAX_LENGTH = 256
"""A longer history is cut to its latest check-ins."""
DAY = 86_400


def scaled_gap(seconds: Array) -> Array:
    scaled: Array = np.log((seconds + 30) / 21_600) / 2.5
    return scaled


def scaled_distance(metres: Array) -> Array:
    scaled: Array = np.log((metres + 25) / 1_500) / 2
    return scaled


def distance(one: Array, other: Array) -> Array:
    """Metres between points that have their three axes first."""
    metres: Array = np.sqrt(np.square(one - other).sum(0))
    return metres


def sun_angle(time: Array, longitude: Array) -> Array:
    """The hour of day in radians. Solar time is known everywhere, which a time zone is not."""
    angle: Array = (time + 240 * longitude) % DAY * (2 * np.pi / DAY)
    return angle.astype(np.float32)


@dataclass(frozen=True, eq=False)
class Trajectories:
    """Concatenated histories, with one entry for each check-in on every array's last axis."""

    position: Array
    """How many of the user's check-ins came before."""
    length: Array
    """Of the user's whole history."""
    time: Array
    angle: Array
    point: Array
    place: Array
    """Equal within a history where the place is the same."""
    category: Array
    visits: Array
    """How often the user had been at this place before."""
    move: Array
    """How the user came here: the gap, the distance, and whether it was a return. Zero for the first."""
    move_sum: Array
    """The sum of the user's moves so far."""

    @classmethod
    def blank(cls, lengths: Array, max_length: int = MAX_LENGTH) -> Self:
        """Room for the first `max_length` check-ins of histories of these lengths."""
        kept = np.minimum(lengths, max_length)
        size = int(kept.sum())
        return cls(
            position=np.arange(size) - np.repeat(np.cumsum(kept) - kept, kept),
            length=np.repeat(lengths, kept),
            time=np.zeros(size, np.int64),
            angle=np.zeros(size, np.float32),
            point=np.zeros((3, size), np.float32),
            place=np.zeros(size, np.int32),
            category=np.zeros(size, np.int32),
            visits=np.zeros(size, np.float32),
            move=np.zeros((3, size), np.float32),
            move_sum=np.zeros((3, size), np.float32),
        )

    @classmethod
    def of_units(cls, units: list[Unit], catalog: Catalog | SpatialIndex) -> Self:
        """Real histories, less the check-ins whose position nobody knows."""
        usable = [
            np.flatnonzero((u.rows["place"] >= 0) | np.isfinite(u.rows["latitude"] + u.rows["longitude"]))
            for u in units
        ]
        listed, own_place, time, latitude, longitude = (
            np.concatenate([u.rows[name][rows[-MAX_LENGTH:]] for u, rows in zip(units, usable, strict=True)])
            for name in ("place", "own_place", "time", "latitude", "longitude")
        )
        latitude = np.where(listed >= 0, catalog.latitude[listed], latitude)
        longitude = np.where(listed >= 0, catalog.longitude[listed], longitude)

        paths = cls.blank(np.minimum([len(rows) for rows in usable], MAX_LENGTH))
        paths.time[:], paths.place[:] = time, own_place
        paths.angle[:] = sun_angle(time, longitude)
        paths.point[:] = on_sphere(latitude, longitude).T
        paths.category[:] = np.where(listed >= 0, catalog.category[listed], -1)
        rows = np.arange(len(time))
        first = rows - paths.position
        key = (first << 32) + own_place
        order = np.argsort(key, kind="stable")
        paths.visits[order] = rows - np.searchsorted(key[order], key[order])
        paths.record_moves(paths.moves())
        running = np.cumsum(paths.move, axis=1, dtype=np.float64)
        paths.move_sum[:] = running - running[:, first]
        return paths

    def moves(self) -> Array:
        """The rows that follow another of the same user."""
        return np.flatnonzero(self.position)

    def gaps(self, rows: Array) -> Array:
        seconds: Array = self.time[rows] - self.time[rows - 1]
        return seconds

    def distances(self, rows: Array) -> Array:
        return distance(self.point[:, rows], self.point[:, rows - 1])

    def record_moves(self, rows: Array) -> None:
        self.move[0, rows] = scaled_gap(self.gaps(rows))
        self.move[1, rows] = scaled_distance(self.distances(rows))
        self.move[2, rows] = np.where(self.visits[rows] > 0, 1, -1)

    def earlier(self, rows: Array) -> tuple[Array, Array]:
        """Each row's earlier rows, latest first, and which of them are not padding. [rows, earlier]"""
        position = self.position[rows, None]
        back = np.arange(1, position.max(initial=1) + 1)
        return rows[:, None] - np.minimum(back, position), back <= position

    def context(self, rows: Array) -> Array:
        """[rows, MOVE_CONTEXT]"""
        return evaluate(MOVE_CONTEXT, self, rows).T

    def return_features(self, rows: Array, earlier: Array, time: Array) -> Array:
        """The features of returning to each earlier check-in at `time`. [rows, RETURN_PRIOR, earlier]"""
        last = rows[:, None] - 1
        was_last = self.place[earlier] == self.place[last]
        angle = (self.angle[last] + (time[:, None] - self.time[last]) % DAY * (2 * np.pi / DAY)).astype("f4")
        features = np.zeros((len(rows), len(RETURN_PRIOR), earlier.shape[1]), np.float32)
        view = dict(zip(RETURN_PRIOR, features.swapaxes(0, 1), strict=True))
        view["age"][:] = scaled_gap((time[:, None] - self.time[earlier]).astype(np.float32)) * 2
        metres = distance(self.point.take(earlier, 1), self.point[:, last])
        view["distance"][:] = scaled_distance(metres) * 1.5
        view["same_hour"][:] = np.cos(angle - self.angle[earlier]) * 1.5
        view["log_visits"][:] = np.log1p(self.visits[earlier])
        view["is_last_place"][:] = was_last * np.float32(3)
        # Padding repeats the first row, which followed nothing.
        view["followed_last_place"][:, :-1] = (was_last[:, 1:] & (earlier[:, 1:] < earlier[:, :-1])) * 2
        view["is_second_last"][:, 1:2] = 3
        return features


# What the generator knows before a move. Scales are tuned. [rows]
MOVE_CONTEXT: Mapping[str, Callable[[Trajectories, Array], Array]] = {
    "last_gap": lambda t, rows: t.move[0, rows - 1] / 2,
    "last_distance": lambda t, rows: t.move[1, rows - 1] / 2,
    "last_was_return": lambda t, rows: t.move[2, rows - 1] / 2,
    "mean_gap": lambda t, rows: t.move_sum[0, rows - 1] / (t.position[rows] + 2) * 1.5,
    "mean_distance": lambda t, rows: t.move_sum[1, rows - 1] / (t.position[rows] + 2) * 1.5,
    "return_rate": lambda t, rows: t.move_sum[2, rows - 1] / (t.position[rows] + 2) * 1.5,
    "log_position": lambda t, rows: np.log(t.position[rows] / 16) / 2,
    "log_length": lambda t, rows: np.log(t.length[rows] / 48) / 2,
}
# The rows of `return_features`, each with its tuned weight in the generator's prior.
RETURN_PRIOR = {
    "age": -0.3,
    "distance": -0.3,
    "same_hour": 0.3,
    "log_visits": 0.0,
    "is_last_place": -0.5,
    "followed_last_place": 0.3,
    "is_second_last": 0.0,
}
