"""The gain from joining: the personal model against one without the shared track, on reserved check-ins.

A user is left out of their own features, released counts included, so those check-ins reach the personal
model only through the small shared networks.
"""

import numpy as np

from fedkg.task.trial import Joined, Outcomes, Trial
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.places import position_km
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg.tasks.poi.personal.data_splits import MIN_RESERVED, reserved_rows
from fedkg.tasks.poi.personal.fitting import without_shared_track

_K = 10
_SHORT_HISTORY, _AWAY_KM = 5, 100
_EXPLANATION = (
    f"They are users' latest check-ins. Acc@{_K} is how often the place visited was among the {_K} offered, "
    "so higher is better. For new places, only places that the user had not been to were offered. A short "
    f"history has under {_SHORT_HISTORY} check-ins, and a traveller was last seen over {_AWAY_KM} km from "
    "their usual area."
)


def trial(table: CheckIns, joined: Joined) -> Trial:
    rows = reserved_rows(table, joined.model.feature_store)
    return Trial(
        metric=f"Acc@{_K}",
        meaning=f"the share of visits foreseen in a list of {_K}",
        higher_is_better=True,
        is_share=True,
        explanation=_EXPLANATION,
        score=lambda _, hits: float(hits.mean()),
        parts=_outcomes(table, joined, rows) if len(rows) else (),
    )


def _outcomes(table: CheckIns, joined: Joined, rows: Array) -> list[Outcomes]:
    context = joined.context
    models = joined.model, without_shared_track(table, joined.model, rows, context.seed)
    user = table.user[rows]
    earlier = [slice(first, row) for first, row in zip(table.starts[user], rows, strict=True)]
    new = table.first_visits[rows]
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
    return [whole, *(each for each in slices if len(each.unit) >= MIN_RESERVED)]


def _km_from_home(table: CheckIns, rows: slice) -> float:
    """Of the last of these check-ins that has a position, from their median."""
    points = position_km(table.latitude[rows], table.longitude[rows])
    points = points[points.any(1)]
    return float(np.linalg.norm(points[-1] - np.median(points, 0))) if len(points) else 0.0
