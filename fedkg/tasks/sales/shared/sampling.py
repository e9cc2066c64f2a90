"""The series of a unit that take part in a stage."""

import numpy as np

from fedkg.task.units import Unit
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.series import FeatureSchema

_MAX_SERIES_PER_UNIT = 4


class BoundedSchema(FeatureSchema):
    """A fit takes cubic time in the regressors that vary, and a job can pick ones that vary in one unit."""

    max_regressors = 400


def sample_series(schema: FeatureSchema, unit: Unit, rng: np.random.Generator) -> list[Panel]:
    """A few of the unit's series, each as a panel, less those with too few sales to learn from."""
    rows, sample = unit.rows, []
    names = {column.name: name for column in schema.columns if (name := f"column.{column.name}") in rows}
    for member in rng.permutation(np.unique(rows["series"]))[:_MAX_SERIES_PER_UNIT]:
        own = rows["series"] == member
        cells = {column: rows[name][own] for column, name in names.items()}
        sample.append(Panel.of_series(schema.grid, rows["day"][own], rows["sales"][own], cells))
    return [panel for panel in sample if (panel.sales > 0).sum() > 1]
