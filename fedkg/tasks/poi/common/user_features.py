"""What a user's own check-ins say about each place that they know, and about the moment."""

import numpy as np

from fedkg.tasks.poi.common.history import Array, History, Queries

F = np.float32
KERNELS = (
    "usual",
    "this season",
    "daypart",
    "minute",
    "hour lately",
    "day type",
    "hour and day type",
    "weekday",
    "hour and weekday",
    "like gap",
    "follows",
)
TIMINGS = ("once", "last", "back", "minutes ago", "hours ago", "days ago", "due", "span")
HABITS = KERNELS + TIMINGS
CONTEXT = (
    "gap",
    "within hours",
    "within minutes",
    "length",
    "novelty",
    "novelty at this hour",
    "visits to last",
    "repeats",
    "midnight",
    "morning",
    "weekend",
)
DAY_STARTS = 4
SATURDAY = 5


class UserHistoryStats:
    """Counts past visits to each distinct place, weighted by how like the moment they were."""

    def __init__(self, history: History, moments: Queries) -> None:
        self.history, self.moments = history, moments
        rows, places = len(history.visit), len(history.place)
        self.known = history.first < moments.cut[:, None]
        self.last = history.visit[moments.cut - 1]
        self.gap = (moments.hours - history.hours[moments.cut - 1]).astype(F)
        # Two further columns: a first visit to any place, which has habits too, and any visit.
        self._visits = np.zeros((rows, places + 2), F)
        self._visits[np.arange(rows), history.visit] = 1
        self._visits[history.first[1:], -2] = 1
        self._visits[:, -1] = 1
        self.counts = np.cumsum(self._visits[:, :places], axis=0)[moments.cut - 1]
        sums = (self._kernels().reshape(-1, rows) @ self._visits).reshape(len(KERNELS), len(moments), -1)
        self.usual = sums[0, :, :places]
        self.at_this_hour = sums[KERNELS.index("hour and day type"), :, :places]
        # The first score is a place's usual share. The others are lifts over it, which are smoothed
        # so that a kernel with little under it says little.
        share = (sums[0, :, :-1] + 0.02) / (sums[0, :, -1:] + 0.04)
        self._scores = np.log((sums[..., :-1] / share + 1) / (sums[..., -1:] + 1))
        self._scores[0] = 0.7 * np.log(share) + 1.7

    def _kernels(self) -> Array:
        """[KERNELS, moments, check-ins]"""
        history, moments = self.history, self.moments
        back = moments.cut.astype(F)[:, None] - np.arange(len(history.visit), dtype=F)
        past = (back > 0).astype(F)
        usual = past / np.sqrt(1 + np.abs(back) / 8)
        age = (moments.hours - history.hours[0]).astype(F)[:, None] - (
            history.hours - history.hours[0]
        ).astype(F)
        apart = _dial(moments.clock) @ _dial(history.clock).T - 1
        daypart = np.exp(2.5 * apart)
        hour = np.square(np.square(daypart))
        today, then = _weekday(moments.clock)[:, None], _weekday(history.clock)
        weekday = past * (today == then)
        day_type = usual * ((today >= SATURDAY) == (then >= SATURDAY))
        gaps = np.log(np.diff(history.hours, prepend=-1e6) + 0.1).astype(F)
        like_gap = np.exp(-np.minimum(np.square(np.log(self.gap + 0.1)[:, None] - gaps), 20))
        follows = np.concatenate([[-1], history.visit[:-1]]) == self.last[:, None]
        return np.array(
            [
                usual,
                past / (1 + np.square(age / 1000)),
                usual * daypart,
                usual * np.exp(70 * np.maximum(apart, -0.4)),
                past * hour / (1 + np.square(back / 12)),
                day_type,
                day_type * hour,
                weekday * usual,
                weekday * hour,
                usual * like_gap,
                past * follows * like_gap,
            ]
        )

    def of_places(self, rows: Array, columns: Array) -> Array:
        """[HABITS, rows, candidates] for the distinct places in `columns`, [rows, candidates]."""
        history, cut = self.history, self.moments.cut[rows, None]
        seen = self._visits[:, :-2].astype(np.int32) * np.arange(len(history.visit), dtype=np.int32)[:, None]
        latest = np.maximum.accumulate(seen)[cut - 1, columns]
        count = self.counts[rows[:, None], columns]
        age = np.maximum(self.moments.hours[rows, None] - history.hours[latest], 0).astype(F)
        span = np.maximum(history.hours[latest] - history.hours[history.first][columns], 0).astype(F)
        back = (cut - latest).astype(F)
        overdue = np.log((age + 1) * np.maximum(count, 1) / (span + 100))
        timings = [
            (count == 1) - F(0.5),
            2 * (back == 1).astype(F),
            np.log(back) - 2,
            2 * near(age, 0.25),
            2 * near(age, 10),
            2 * near(age, 100) - 0.5,
            2 * near(overdue, 1) - 1,
            np.log1p(span / 24) / 2 - 0.6,
        ]
        scores = self._scores.reshape(len(KERNELS), -1).take(
            rows[:, None] * self._scores.shape[2] + columns, 1
        )
        return np.concatenate([scores, timings])

    def context(self) -> Array:
        """[CONTEXT, moments]"""
        moments = self.moments
        repeats = np.cumsum(np.diff(self.history.visit, prepend=-1) == 0)[moments.cut - 1]
        features = [
            np.log(self.gap + 0.1) / 2.5 - 1,
            2 * near(self.gap, 4) - 0.6,
            2 * near(self.gap, 0.25) - 0.2,
            np.log(moments.cut) - 3,
            2 * self._scores[0, :, -1] - 2.2,
            2 * self._scores[KERNELS.index("hour and day type"), :, -1],
            np.log(self.counts[np.arange(len(moments)), self.last]) - 1,
            np.log((repeats + 0.3) / (moments.cut + 2)) + 2.5,
            *_dial(moments.clock).T,
            2 * (_weekday(moments.clock) >= SATURDAY) - 0.6,
        ]
        return np.array(features, F)


def near(distance: Array, width: float) -> Array:
    """1 at no distance, a half at `width`, and falling slowly beyond."""
    closeness: Array = 1 / (1 + np.square(distance * (1 / width)))
    return closeness


def _dial(clock: Array) -> Array:
    angle = (clock % 24 * (np.pi / 12)).astype(F)
    return np.array([np.cos(angle), np.sin(angle)]).T


def _weekday(clock: Array) -> Array:
    weekday: Array = ((clock - DAY_STARTS) // 24 % 7).astype(np.int8)
    return weekday
