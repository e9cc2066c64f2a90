"""Histories as the generator and the discriminator read them, whether real or synthetic.

Whatever is computed for a row reads only that user's rows.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedkg.task.units import Unit
from fedkg.tasks.poi.common.catalog import Catalog, on_sphere
from fedkg.tasks.poi.stgan.spatial_index import Array, SpatialIndex

LONGEST = 256
"""A longer history is cut to its latest check-ins."""
DAY = 86_400
CONTEXT_FEATURES = 8
POSITION_FEATURE = 6
RETURN_FEATURES = 7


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
    """Histories end to end, with one entry for each check-in on every array's last axis."""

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
    moved: Array
    """The sum of the user's moves so far."""

    @classmethod
    def blank(cls, lengths: Array, longest: int = LONGEST) -> Self:
        """Room for the first `longest` check-ins of histories of these lengths."""
        kept = np.minimum(lengths, longest)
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
            moved=np.zeros((3, size), np.float32),
        )

    @classmethod
    def of_units(cls, units: list[Unit], catalog: Catalog | SpatialIndex) -> Self:
        """Real histories, less the check-ins whose position nobody knows."""
        usable = [
            np.flatnonzero((u.rows["place"] >= 0) | np.isfinite(u.rows["latitude"] + u.rows["longitude"]))
            for u in units
        ]
        listed, own_place, time, latitude, longitude = (
            np.concatenate([u.rows[name][rows[-LONGEST:]] for u, rows in zip(units, usable, strict=True)])
            for name in ("place", "own_place", "time", "latitude", "longitude")
        )
        latitude = np.where(listed >= 0, catalog.latitude[listed], latitude)
        longitude = np.where(listed >= 0, catalog.longitude[listed], longitude)

        trails = cls.blank(np.minimum([len(rows) for rows in usable], LONGEST))
        trails.time[:], trails.place[:] = time, own_place
        trails.angle[:] = sun_angle(time, longitude)
        trails.point[:] = on_sphere(latitude, longitude).T
        trails.category[:] = np.where(listed >= 0, catalog.category[listed], -1)
        rows = np.arange(len(time))
        first = rows - trails.position
        key = (first << 32) + own_place
        order = np.argsort(key, kind="stable")
        trails.visits[order] = rows - np.searchsorted(key[order], key[order])
        trails.note_moves(trails.moves())
        running = np.cumsum(trails.move, axis=1, dtype=np.float64)
        trails.moved[:] = running - running[:, first]
        return trails

    def moves(self) -> Array:
        """The rows that follow another of the same user."""
        return np.flatnonzero(self.position)

    def gaps(self, rows: Array) -> Array:
        seconds: Array = self.time[rows] - self.time[rows - 1]
        return seconds

    def distances(self, rows: Array) -> Array:
        return distance(self.point[:, rows], self.point[:, rows - 1])

    def note_moves(self, rows: Array) -> None:
        self.move[0, rows] = scaled_gap(self.gaps(rows))
        self.move[1, rows] = scaled_distance(self.distances(rows))
        self.move[2, rows] = np.where(self.visits[rows] > 0, 1, -1)

    def earlier(self, rows: Array) -> tuple[Array, Array]:
        """[rows, most] each row's earlier rows, latest first, and which of them are not padding."""
        position = self.position[rows, None]
        back = np.arange(1, position.max(initial=1) + 1)
        return rows[:, None] - np.minimum(back, position), back <= position

    def context(self, rows: Array) -> Array:
        """[rows, CONTEXT_FEATURES] the last move and the user's habits, before each row."""
        position = self.position[rows]
        features = np.empty((CONTEXT_FEATURES, len(rows)), np.float32)
        features[:3] = self.move[:, rows - 1] / 2
        features[3:6] = self.moved[:, rows - 1] / (position + 2) * 1.5
        features[POSITION_FEATURE] = np.log(position / 16) / 2
        features[7] = np.log(self.length[rows] / 48) / 2
        return features.T

    def return_options(self, rows: Array, earlier: Array, time: Array) -> Array:
        """[rows, RETURN_FEATURES, most] what speaks for going back, at `time`, to each earlier check-in."""
        last = rows[:, None] - 1
        was_last = self.place[earlier] == self.place[last]
        angle = (self.angle[last] + (time[:, None] - self.time[last]) % DAY * (2 * np.pi / DAY)).astype("f4")
        features = np.zeros((len(rows), RETURN_FEATURES, earlier.shape[1]), np.float32)
        features[:, 0] = scaled_gap((time[:, None] - self.time[earlier]).astype(np.float32)) * 2
        features[:, 1] = scaled_distance(distance(self.point.take(earlier, 1), self.point[:, last])) * 1.5
        features[:, 2] = np.cos(angle - self.angle[earlier]) * 1.5
        features[:, 3] = np.log1p(self.visits[earlier])
        features[:, 4] = was_last * np.float32(3)
        # A check-in that followed the last place. Padding repeats the first row, which followed nothing.
        features[:, 5, :-1] = (was_last[:, 1:] & (earlier[:, 1:] < earlier[:, :-1])) * np.float32(2)
        # There and back: the check-in before the last.
        features[:, 6, 1:2] = 3
        return features
