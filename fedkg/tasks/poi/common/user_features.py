"""Features from one user's own check-ins: of each place that they have visited, and of each query.

A *known* place is one that the user has visited before the query. A *lift* is a ratio of two shares, as in
association rules, so 1 means no effect. A *gap* is the time since the previous check-in.

The tables at the end map each feature's name to its function. Saved weights depend on their order.
The constants are tuned. Offsets and scales keep each feature near 0 and of order 1.
"""

from collections.abc import Callable, Mapping

import numpy as np

from fedkg.tasks.poi.common.history import Array, History, Queries, along

F32 = np.float32
DAY_START_HOUR = 4
SATURDAY = 5


class UserFeatures:
    """Kernel-weighted counts of a user's visits to each of their places, before each query."""

    def __init__(self, history: History, queries: Queries) -> None:
        self.history, self.queries = history, queries
        (users, rows), places, before = history.visit.shape, history.place.shape[1], queries.cut - 1
        self.known = history.first[:, None, :] < queries.cut[:, :, None]
        """Whether the place was visited before the query. [users, queries, places]"""
        self.last = along(history.visit, before)
        """The place of the check-in before each query."""
        self.gap = (queries.hours - along(history.hours, before)).astype(F32)
        self.hour, self.weekday = on_circle(queries.clock), weekday_of(queries.clock)
        self.previous = np.hstack([np.full((users, 1), -1), history.visit[:, :-1]])
        """The place of the check-in before each check-in."""
        self.repeats = along(np.cumsum(history.visit == self.previous, axis=1), before)
        """How many check-ins before each query were at the same place as the one before them."""
        # One-hot visits, with two more columns: a first visit to any place, and any visit.
        visits = np.zeros((users, rows, places + 2), F32)
        visits.reshape(users * rows, -1)[np.arange(users * rows), history.visit.ravel()] = 1
        visits[:, 1:, -2] = (along(history.first, history.visit) == np.arange(rows))[:, 1:]
        visits[..., -1] = 1
        self.one_hot = visits[..., :places]
        """The place of each check-in. [users, check-ins, places]"""
        pairs = _Pairs(self)
        self.counts: Array = (pairs.past @ visits)[..., :places]
        sums = self._sums = evaluate(KERNELS, pairs) @ visits
        # Additive smoothing keeps a lift near 1 where a kernel covers few check-ins.
        share = (sums[0, ..., :-1] + 0.02) / (sums[0, ..., -1:] + 0.04)
        self._scores: Array = np.log((sums[..., :-1] / share + 1) / (sums[..., -1:] + 1))
        self._scores[0] = 0.7 * np.log(share) + 1.7

    def weighted_visits(self, kernel: str) -> Array:
        """Visits to each place, weighted by the kernel. [users, queries, known places]"""
        return self._sums[_KERNEL_ROW[kernel], ..., :-2]

    def exploration(self, kernel: str) -> Array:
        """The kernel's feature for first visits, as if they all went to one place. [users, queries]"""
        return self._scores[_KERNEL_ROW[kernel], ..., -1]

    def features(self, rows: Array, columns: Array) -> Array:
        """[USER_FEATURES, rows, candidates]. `rows` indexes all users' queries, and `columns` places."""
        cells = rows[:, None] * self._scores.shape[-1] + columns
        scores = self._scores.reshape(len(KERNELS), -1).take(cells, 1)
        return np.concatenate([scores, evaluate(RECENCY_FEATURES, _LastVisits(self, rows, columns))])


class _Pairs:
    """Compares each query with each check-in. `lag` counts check-ins, and `age` hours."""

    def __init__(self, user: UserFeatures) -> None:
        history, queries, start = user.history, user.queries, user.history.hours[:, :1]
        self.lag = queries.cut.astype(F32)[..., None] - np.arange(history.visit.shape[1], dtype=F32)
        self.age = (queries.hours - start).astype(F32)[..., None] - (history.hours - start).astype(F32)[
            :, None
        ]
        self.past = (self.lag > 0).astype(F32)
        self.recency = self.past / np.sqrt(1 + np.abs(self.lag) / 8)
        # Von Mises kernels on the time of day.
        self.clock_cosine = user.hour @ on_circle(history.clock).mT - 1
        self.daypart = np.exp(2.5 * self.clock_cosine)
        self.hour = np.square(np.square(self.daypart))
        today, then = user.weekday[..., None], weekday_of(history.clock)[:, None]
        self.weekday = self.past * (today == then)
        self.day_type = self.recency * ((today >= SATURDAY) == (then >= SATURDAY))
        log_gaps = np.log(np.diff(history.hours, prepend=-1e6) + 0.1).astype(F32)[:, None]
        self.similar_gap = np.exp(-np.minimum(np.square(np.log(user.gap + 0.1)[..., None] - log_gaps), 20))
        self.follows = user.previous[:, None] == user.last[..., None]


class _LastVisits:
    """The last visit to each candidate: its `lag` and `age`, and the `span` of hours since the first."""

    def __init__(self, user: UserFeatures, rows: Array, columns: Array) -> None:
        history, cut = user.history, user.queries.cut.take(rows)[:, None]
        (users, length), places = history.visit.shape, history.place.shape[1]
        owner = rows[:, None] // user.last.shape[1]
        # Check-ins sorted by user, place and time, so that a place's n-th visit lies n - 1 after its first.
        visit = (history.visit + places * np.arange(users)[:, None]).ravel()
        order, sizes = np.argsort(visit, kind="stable"), np.bincount(visit, minlength=users * places)
        self.count: Array = user.counts.reshape(-1, places)[rows[:, None], columns]
        start = (np.cumsum(sizes) - sizes)[owner * places + columns]
        visited = self.count > 0
        first = np.where(visited, order.take(start, mode="clip"), owner * length)
        latest = np.where(visited, order.take(start + self.count.astype(np.intp) - 1, mode="clip"), first)
        hours = history.hours.take(latest)
        self.lag: Array = (cut - (latest - owner * length)).astype(F32)
        self.age: Array = (user.queries.hours.take(rows)[:, None] - hours).astype(F32)
        self.span: Array = (hours - history.hours.take(first)).astype(F32)


def evaluate(features: Mapping[str, Callable[..., Array]], *inputs: object) -> Array:
    """Every feature of a table, stacked along a new first axis."""
    return np.array([feature(*inputs) for feature in features.values()], F32)


def near(distance: Array, width: float) -> Array:
    """A Cauchy kernel: 1 at distance 0, and a half at `width`."""
    closeness: Array = 1 / (1 + np.square(distance * (1 / width)))
    return closeness


def on_circle(clock: Array) -> Array:
    angle = ((clock - 24 * np.floor(clock / 24)) * (np.pi / 12)).astype(F32)
    return np.stack([np.cos(angle), np.sin(angle)], -1)


def weekday_of(clock: Array) -> Array:
    weekday: Array = (np.floor((clock - DAY_START_HOUR) / 24).astype(np.int32) % 7).astype(np.int8)
    return weekday


# Kernels weigh each earlier check-in by its similarity to a query. [users, queries, check-ins]
# The first gives the feature "log share of the user's visits". Each of the others gives a log lift: the
# place's share under that kernel, over its share under the first.
KERNELS: Mapping[str, Callable[[_Pairs], Array]] = {
    "visit_share": lambda p: p.recency,
    "recent_weeks": lambda p: p.past / (1 + np.square(p.age / 1000)),
    "same_daypart": lambda p: p.recency * p.daypart,
    "same_half_hour": lambda p: p.recency * np.exp(70 * np.maximum(p.clock_cosine, -0.4)),
    "same_hour_recently": lambda p: p.past * p.hour / (1 + np.square(p.lag / 12)),
    "same_day_type": lambda p: p.day_type,  # Both on workdays, or both at the weekend.
    "same_hour_and_day_type": lambda p: p.day_type * p.hour,
    "same_weekday": lambda p: p.weekday * p.recency,
    "same_hour_and_weekday": lambda p: p.weekday * p.hour,
    "similar_gap": lambda p: p.recency * p.similar_gap,  # Check-ins that followed a similar gap.
    "follows_last_place": lambda p: p.past * p.follows * p.similar_gap,
}
# When a place was visited. [queries, candidates]
RECENCY_FEATURES: Mapping[str, Callable[[_LastVisits], Array]] = {
    "visited_once": lambda v: (v.count == 1) - F32(0.5),
    "is_last_place": lambda v: 2 * (v.lag == 1).astype(F32),
    "log_check_ins_since": lambda v: np.log(v.lag) - 2,
    "visited_minutes_ago": lambda v: 2 * near(v.age, 0.25),
    "visited_hours_ago": lambda v: 2 * near(v.age, 10),
    "visited_days_ago": lambda v: 2 * near(v.age, 100) - 0.5,
    # Highest when the time since the last visit equals the mean interval between visits.
    "visit_is_due": lambda v: 2 * near(np.log((v.age + 1) * np.maximum(v.count, 1) / (v.span + 100)), 1) - 1,
    "log_days_first_to_last": lambda v: np.log1p(v.span / 24) / 2 - 0.6,
}
USER_FEATURES = (*KERNELS, *RECENCY_FEATURES)
# The context of a query, which all its candidates share. [users, queries]
QUERY_FEATURES: Mapping[str, Callable[[UserFeatures], Array]] = {
    "log_gap": lambda u: np.log(u.gap + 0.1) / 2.5 - 1,
    "gap_of_hours": lambda u: 2 * near(u.gap, 4) - 0.6,
    "gap_of_minutes": lambda u: 2 * near(u.gap, 0.25) - 0.2,
    "log_history_length": lambda u: np.log(u.queries.cut) - 3,
    # How often the user goes somewhere new: at any time, and its lift at this hour.
    "exploration_rate": lambda u: 2 * u.exploration("visit_share") - 2.2,
    "exploration_at_this_hour": lambda u: 2 * u.exploration("same_hour_and_day_type"),
    "log_visits_to_last_place": lambda u: (
        np.log(np.take_along_axis(u.counts, u.last[..., None], 2)[..., 0]) - 1
    ),
    "log_repeat_rate": lambda u: np.log((u.repeats + 0.3) / (u.queries.cut + 2)) + 2.5,
    "hour_cosine": lambda u: u.hour[..., 0],
    "hour_sine": lambda u: u.hour[..., 1],
    "is_weekend": lambda u: 2 * (u.weekday >= SATURDAY) - 0.6,
}
_KERNEL_ROW = {name: row for row, name in enumerate(KERNELS)}
