"""The gain from joining: the personal model's trial and one fitted alone forecast the latest periods.

Neither was trained or chosen on those periods, and the shared track does not read them.
"""

from dataclasses import replace

import numpy as np

from fedkg.reports.section import counted
from fedkg.task.trial import MIN_UNITS, Joined, Outcomes, Trial
from fedkg.tasks.sales.common.calendar import TIME_GRIDS
from fedkg.tasks.sales.config import PERIOD_NAMES
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.fitting import trial_alone
from fedkg.tasks.sales.personal.forecaster import Forecaster
from fedkg.tasks.sales.personal.metrics import wape
from fedkg.tasks.sales.personal.splits import ValidationSplit, target_periods

_MAX_SERIES, _ORIGINS = 500, 5
_FIT_NOISE = 0.005  # Two deviations are the 1% by which equally good fits may differ at promotion.


def trial(table: SalesTable, joined: Joined) -> Trial:
    parts, explanation = [], "They are the latest periods of sales."
    if len(table.series) >= MIN_UNITS:
        alone, split = trial_alone(table, joined.context)
        parts = _outcomes(split, joined.model.trial, alone, joined.context.seed) if split.tested else []
        ahead = max(min(split.horizon, split.tested.stop - split.cutoff), 1)
        latest, ahead_text = (counted(n, PERIOD_NAMES[table.frequency]) for n in (len(split.tested), ahead))
        explanation = (
            f"They are the latest {latest} of sales, forecast from several dates up to {ahead_text} ahead. "
            "In another season the gain may differ."
        )
    return Trial(
        metric="WAPE",
        meaning="the forecast error",
        higher_is_better=False,
        explanation=f"{explanation} WAPE is the sum of absolute errors over the sum of sales, so lower is "
        "better. A young series has under a year of history.",
        score=wape,
        parts=parts,
        fit_noise=_FIT_NOISE,
    )


def _outcomes(split: ValidationSplit, joined: Forecaster, alone: Forecaster, seed: int) -> list[Outcomes]:
    table, tested, grid = split.table, split.tested, TIME_GRIDS[split.table.frequency]
    period, observed = grid.period(table.day), np.isfinite(table.sales)
    # As far ahead as the job's horizon, where the models have not been trained past the origin.
    start = max(min(tested.stop - split.horizon, tested.start), split.cutoff)
    before, during = (table.owner[observed & rows] for rows in (period < start, split.is_tested(period)))
    chosen = np.random.default_rng(seed).permutation(np.intersect1d(before, during))[:_MAX_SERIES]
    # Several origins, as the gain from one depends on what came just before it.
    origins = np.arange(start, tested.stop, min(split.horizon, -(-(tested.stop - start) // _ORIGINS)))
    asked = replace(split, origins=dict.fromkeys(chosen.tolist(), origins))
    ours, theirs = joined.windows(asked), alone.windows(asked)
    first, last = period[table.starts[:-1]], period[table.starts[1:] - 1]
    # The shared track leaves out fewer periods of a short series.
    unread = (last + 1 - grid.held_back(last + 1 - first))[ours["series"], None]
    periods = target_periods(ours)
    rows = split.is_tested(periods) & (periods >= unread) & np.isfinite(ours["sales"])
    unit = ours["series"][np.nonzero(rows)[0]]
    whole = Outcomes(
        name="all series",
        unit=unit,
        truth=ours["sales"][rows],
        joined=joined.predict(ours)[0][rows],
        alone=alone.predict(theirs)[0][rows],
    )
    young = tested.start - first[unit] < grid.year
    return [whole, whole.where("young series", young)] if young.any() and not young.all() else [whole]
