"""The gain from joining: two fits without the silo's latest periods, both asked to forecast those."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedkg.reports.section import counted
from fedkg.task.base import Task
from fedkg.task.context import Context
from fedkg.task.stage import State
from fedkg.task.trial import MIN_UNITS, Outcomes, Trial
from fedkg.tasks.sales.common.calendar import TIME_GRIDS
from fedkg.tasks.sales.config import PERIOD_NAMES
from fedkg.tasks.sales.data.missing import for_personal_use
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.metrics import wape

_MAX_SERIES = 500


def trial(task: Task, table: SalesTable, context: Context, state: State) -> Trial:
    # Without its span, or a fit would fill the held-out periods with zeros.
    table, grid = replace(for_personal_use(table), span=None), TIME_GRIDS[table.frequency]
    period, observed = grid.period(table.day), np.isfinite(table.sales)
    dated = np.unique(period[observed])
    ahead = max(min(context.settings.periods_ahead, len(dated) // 4), 1)
    cutoff = int(dated[-1]) + 1 - ahead if len(dated) else 0
    early, late = period < cutoff, (period >= cutoff) & (period < cutoff + ahead)
    candidates = np.intersect1d(table.owner[early & observed], table.owner[late & observed])
    chosen = np.random.default_rng(context.seed).permutation(candidates)[:_MAX_SERIES]
    parts = []
    if len(chosen) >= MIN_UNITS:
        history, future = table.select(early), table.select(late & np.isin(table.owner, chosen))
        asked = replace(future, sales=np.full(len(future), np.nan))
        models: list[Any] = [task.fit(history, context, each, None).model for each in (state, None)]
        joined, alone = (model.forecast_tables(history, asked).forecast for model in models)
        whole = Outcomes(name="all series", unit=future.owner, truth=future.sales, joined=joined, alone=alone)
        began = period[table.starts[np.sort(chosen)]][future.owner]
        known, young = np.isfinite(future.sales), cutoff - began < grid.year
        parts = [whole.where(whole.name, known)]
        if young.any() and not young.all():
            parts.append(whole.where("young series", known & young))
    explanation = (
        f"They are the latest {counted(ahead, PERIOD_NAMES[table.frequency])} of sales, all forecast from "
        "just before the first. WAPE is the sum of absolute errors over the sum of sales, so lower is "
        "better. A young series has under a year of history. If the job read these periods too, the gain on "
        "later ones may be smaller."
    )
    return Trial(
        metric="WAPE",
        meaning="the forecast error",
        higher_is_better=False,
        explanation=explanation,
        score=wape,
        parts=parts,
    )
