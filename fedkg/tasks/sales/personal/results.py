"""Forecasts as tables: single periods, totals, and scenarios side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts, number_texts
from fedkg.tables.ids import lacking_history
from fedkg.tables.names import key, shown
from fedkg.task.result import Result
from fedkg.tasks.sales.common.calendar import TIME_GRIDS, Array
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.requests import history_spans
from fedkg.tasks.sales.personal.uncertainty import INTERVAL, Uncertainty, pair_codes

ALL, SERIES_ID = "all", "series_id"
MAX_QUANTILES = 99


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Result):
    """Sorted by series, date and scenario. `lower` to `upper` is an 80% interval."""

    series_id: Array
    """In totals by a column, that column's labels."""
    date: Array
    """As text, the way that it was given. `day` has the same as `datetime64[D]`."""
    day: Array
    forecast: Array
    lower: Array
    upper: Array
    _: KW_ONLY
    quantiles: Mapping[float, Array] = field(default_factory=dict)
    """By level. Their columns are named like `q0.95`."""
    last_day: Array | None = None
    """In totals over dates, the last one. `date` is then the first."""
    scenario: Array | None = None
    by: str = SERIES_ID
    """The name of the first column."""
    without_history: tuple[str, ...] = ()
    """The series that had no earlier sales, and so got the silo's typical ones."""
    series_count: int = 0

    def history_note(self) -> str:
        return lacking_history(self.without_history, self.series_count, "series")

    def columns(self) -> dict[str, Array]:
        last_date = None if self.last_day is None else self.last_day.astype(str)
        keys = {self.by: self.series_id, "date": self.date, "last_date": last_date, "scenario": self.scenario}
        return (
            {name: values for name, values in keys.items() if values is not None}
            | {"forecast": self.forecast, "lower": self.lower, "upper": self.upper}
            | {f"q{level}": values for level, values in self.quantiles.items()}
        )

    def dates(self) -> dict[str, Array]:
        return {"date": self.day} | ({} if self.last_day is None else {"last_date": self.last_day})


def checked_levels(quantiles: Sequence[float]) -> list[float]:
    if len(quantiles) > MAX_QUANTILES:
        raise InputError(f"{len(quantiles)} quantiles are over the limit of {MAX_QUANTILES}")
    for level in quantiles:
        if not isinstance(level, Real) or not 0 < level < 1:
            raise InputError(f"a quantile must lie between 0 and 1, as 0.95 does, not {level!r}")
    return sorted(set(map(float, quantiles)))


@dataclass(frozen=True)
class Grouping:
    """Which of the future's rows are added up."""

    by: str
    labels: Texts
    """Of each row of the result, as are `first_row` and `last_day`."""
    first_row: Array
    last_day: Array | None
    totals: Array | None
    """Each future row's total. None if each stands alone."""

    @classmethod
    def of(
        cls,
        history: SalesTable,
        future: SalesTable,
        aliases: Mapping[str, str],
        by: str | None,
        *,
        total: bool,
    ) -> "Grouping":
        if by is None and not total:
            return cls(SERIES_ID, future.series[future.owner], np.arange(len(future)), None, None)
        name, labels, codes = _labels(history, future, aliases, by or SERIES_ID)
        totals = pair_codes(codes, TIME_GRIDS[future.frequency].period(future.day) * (not total))
        order = np.lexsort((future.day, totals))
        starts = np.searchsorted(totals[order], np.arange(totals.max(initial=-1) + 2))
        first, last = order[starts[:-1]], order[starts[1:] - 1]
        return cls(name, labels[codes[first]], first, future.day[last] if total else None, totals)

    def summed(self, values: Array, future: SalesTable, uncertainty: Uncertainty) -> Array:
        """Forecasts add up. Widths add up as far as the errors are correlated. [3, rows of the result]"""
        if self.totals is None:
            return values
        correlations, periods = (
            uncertainty.correlations_by(self.by),
            TIME_GRIDS[future.frequency].period(future.day),
        )
        widths = (correlations.of_totals(side, self.totals, future.owner, periods) for side in values[1:])
        return np.stack([np.bincount(self.totals, values[0]), *widths])


def _labels(
    history: SalesTable, future: SalesTable, aliases: Mapping[str, str], by: str
) -> tuple[str, Texts, Array]:
    """The column's name, its labels, and each future row's index into them."""
    if key(by) == key(SERIES_ID):
        return SERIES_ID, future.series, future.owner
    if (name := future.find(by) or history.find(by)) is None:
        if by != ALL:
            known = ", ".join(sorted({*history.kinds, *future.kinds, ALL}))
            raise InputError(f"no column {shown(by)} to total by; choose from {known}")
        return SERIES_ID, np.array([ALL], object), np.zeros(len(future), int)
    if name in ("last_date", "scenario", "forecast", "lower", "upper"):
        raise InputError(f"the result has its own column {name!r}; rename yours to total by it")
    if future.find(name):
        return name, *number_texts(future.column(name, "text"))
    cells, spans = history.column(name, "text"), history_spans(history, future, aliases)
    labels, codes = number_texts(cells[span.stop - 1] if span.stop else "" for span in spans)
    return name, labels, codes[future.owner]


def as_forecast(
    values: Mapping[str, Array],
    future: SalesTable,
    grouping: Grouping,
    uncertainty: Uncertainty,
    levels: Sequence[float],
    is_new: Array,
) -> Forecast:
    """`values` are each scenario's forecasts and widths for the future's rows."""
    summed = np.stack([grouping.summed(each, future, uncertainty) for each in values.values()], axis=-1)
    summed = summed.reshape(3, -1).astype(np.float32)
    lower, upper, *others = uncertainty.quantiles(summed[0], summed[1:], [*INTERVAL, *levels])
    index = np.repeat(np.arange(len(grouping.labels)), len(values))
    rows = grouping.first_row[index]
    day = future.day[rows].astype("datetime64[D]")
    return Forecast(
        grouping.labels[index],
        day.astype(str) if future.dates is None or grouping.last_day is not None else future.dates[rows],
        day,
        summed[0],
        lower,
        upper,
        quantiles=dict(zip(levels, others, strict=True)),
        last_day=None if grouping.last_day is None else grouping.last_day[index].astype("datetime64[D]"),
        scenario=np.tile(np.array(list(values), object), len(grouping.labels)) if len(values) > 1 else None,
        by=grouping.by,
        without_history=tuple(future.series[is_new]),
        series_count=len(future.series),
    )
