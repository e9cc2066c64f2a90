"""The series of a unit that take part in a stage."""

import numpy as np

from fedkg.task.units import Unit
from fedkg.tasks.sales.common.calendar import Array, TimeGrid
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.series import FeatureSchema

_MAX_SERIES_PER_UNIT = 4


class BoundedSchema(FeatureSchema):
    """A fit takes cubic time in the regressors that vary, and a job can pick ones that vary in one unit."""

    max_regressors = 400


def _is_read(grid: TimeGrid, days: Array) -> Array:
    """All but the periods on which silos measure their gain, unless a whole year of seasons needs them."""
    periods = grid.period(days)
    span = periods[-1] - periods[0] + 1
    return np.asarray(
        periods - periods[0] < max(span - grid.held_back(span), grid.year * (span >= grid.year))
    )


def sample_series(schema: FeatureSchema, unit: Unit, rng: np.random.Generator) -> list[Panel]:
    """A few of the unit's series, each as a panel, less those with too few sales to learn from."""
    rows, sample = unit.rows, []
    names = {column.name: name for column in schema.columns if (name := f"column.{column.name}") in rows}
    for member in rng.permutation(np.unique(rows["series"]))[:_MAX_SERIES_PER_UNIT]:
        own = np.flatnonzero(rows["series"] == member)
        own = own[_is_read(schema.grid, rows["day"][own])]
        cells = {column: rows[name][own] for column, name in names.items()}
        sample.append(Panel.of_series(schema.grid, rows["day"][own], rows["sales"][own], cells))
    return [panel for panel in sample if (panel.sales > 0).sum() > 1]
