"""The gain from joining: two fits without some users' latest check-ins, both asked to recommend those."""

from typing import Any

import numpy as np

from fedkg.task.base import Task
from fedkg.task.stage import State
from fedkg.task.trial import Joined, Outcomes, Trial
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.places import position_km
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg.tasks.poi.personal.feature_store import own_part

_K = 10
_MAX_ROWS, _MAX_ROWS_A_USER, _MIN_ROWS = 2_000, 10, 30
_SHORT_HISTORY, _AWAY_KM = 5, 100
_EXPLANATION = (
    f"They are users' latest check-ins. Acc@{_K} is how often the place visited was among the {_K} offered, "
    "so higher is better. For new places, only places that the user had not been to were offered. A short "
    f"history has under {_SHORT_HISTORY} check-ins, and a traveller was last seen over {_AWAY_KM} km from "
    "their usual area."
)


def trial(task: Task, table: CheckIns, joined: Joined) -> Trial:
    rows = _held_out(table, joined.context.seed)
    return Trial(
        metric=f"Acc@{_K}",
        meaning=f"the share of visits foreseen in a list of {_K}",
        higher_is_better=True,
        is_share=True,
        explanation=_EXPLANATION,
        score=lambda _, hits: float(hits.mean()),
        parts=_outcomes(task, table, joined, rows) if len(rows) >= _MIN_ROWS else (),
    )


def _held_out(table: CheckIns, seed: int) -> Array:
    """The latest tenth, and at least one, of the check-ins of a sample of users who have two or more."""
    lengths = np.diff(table.starts)
    counts = np.where(lengths > 1, (lengths // 10).clip(1, _MAX_ROWS_A_USER), 0)
    order = np.random.default_rng(seed).permutation(len(counts))
    counts[order[counts[order].cumsum() > _MAX_ROWS]] = 0
    return np.flatnonzero(np.arange(len(table)) >= (table.starts[1:] - counts)[table.user])


def _outcomes(task: Task, table: CheckIns, joined: Joined, rows: Array) -> list[Outcomes]:
    context = joined.context
    training = table.select(~np.isin(np.arange(len(table)), rows)).compact()
    state = _without_held_out(joined, table, training) if joined.took_part else joined.state
    models: list[Any] = [task.fit(training, context, each, None).model for each in (state, None)]
    user = table.user[rows]
    earlier = [slice(first, row) for first, row in zip(table.starts[user], rows, strict=True)]
    new = np.array([table.place[row] not in table.place[own] for row, own in zip(rows, earlier, strict=True)])
    located = table.located_by(context.public)
    away = np.array([_km_from_home(located, own) > _AWAY_KM for own in earlier])

    def outcomes(name: str, chosen: Array, *, new_only: bool) -> Outcomes:
        filters = CandidateFilter(new_only=new_only)
        ours, alone = (model.ranks(table, rows[chosen], filters) <= _K for model in models)
        return Outcomes(name=name, unit=user[chosen], truth=rows[chosen], joined=ours, alone=alone)

    whole = outcomes("all check-ins", np.ones(len(rows), bool), new_only=False)
    slices = [
        outcomes("new places", new, new_only=True),
        whole.where("short histories", rows - table.starts[user] < _SHORT_HISTORY),
        whole.where("travellers", away),
    ]
    return [whole, *(each for each in slices if len(each.unit) >= _MIN_ROWS)]


def _without_held_out(joined: Joined, table: CheckIns, training: CheckIns) -> State:
    """The released sums include the held-out check-ins. The silo knows that part exactly, and removes it."""
    context, state = joined.context, joined.state
    whole, kept = (own_part(each, context.public, state, context.seed) for each in (table, training))
    return {**state, **{key: state[key] - state[key].new_tensor(whole[key] - kept[key]) for key in whole}}


def _km_from_home(table: CheckIns, rows: slice) -> float:
    """Of the last of these check-ins that has a position, from their median."""
    points = position_km(table.latitude[rows], table.longitude[rows])
    points = points[points.any(1)]
    return float(np.linalg.norm(points[-1] - np.median(points, 0))) if len(points) else 0.0
