"""A job's answer: each query's estimates and 95% intervals, from the released totals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np

from fedkg.task.result import Result
from fedkg.task.stage import State
from fedkg.tasks.statistics.common import intervals, layout
from fedkg.tasks.statistics.common.intervals import Floats, Interval
from fedkg.tasks.statistics.config import Query, StatisticsSettings, bin_labels, number_text

_FIXED_COLUMNS = (
    "query measure bin quantile estimate low high own own_bounded max_groups max_rows scaled_down"
)


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One query's figures. Each array has one value for each combination of `axes(query)`."""

    query: Query
    interval: Interval
    scaled_down: float
    """The share of units that the bound scaled down."""
    own: Floats | None = None
    """A silo's exact figures, with no bound, range or noise."""
    own_bounded: Floats | None = None
    """The silo's part of the bounded true value."""


def axes(query: Query) -> dict[str, Sequence[str]]:
    """The query's label columns and their labels. The last changes fastest."""
    found: dict[str, Sequence[str]] = {
        (f"by {group.title}" if group.title in _FIXED_COLUMNS.split() else group.title): group.labels
        for group in query.by
    }
    if query.measure == "histogram":
        found["bin"] = bin_labels(query.edges)
    if query.measure == "quantiles":
        found["quantile"] = [*map(number_text, query.quantiles)]
    return found


def interval_of(query: Query, totals: Floats, deviation: float) -> Interval:
    by_group = totals.reshape(query.groups, query.width)
    if query.measure == "mean":
        return intervals.mean(by_group, deviation, *query.edges)
    if query.measure == "quantiles":
        edges = np.array(query.edges)
        each = [intervals.quantile(by_group, deviation, edges, level) for level in query.quantiles]
        return Interval(*np.stack(each, axis=-1).reshape(3, -1))
    return intervals.total(totals, deviation)


def without_noise(values: Floats) -> Interval:
    return Interval(values, values, values)


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(Result):
    """The answer to a statistics job, with one row for each query, group and bin or quantile."""

    figures: Sequence[Figures]
    silos: int
    """How many silos the estimates cover."""

    @classmethod
    def released(cls, settings: StatisticsSettings, state: State) -> Self:
        vector, deviation = state[layout.TOTALS].numpy(), float(state[layout.DEVIATION])
        if not state[layout.STEPS]:
            vector = np.full_like(vector, np.nan)
        figures = [
            Figures(
                query=slot.bounding.query,
                interval=interval_of(
                    slot.bounding.query, vector[slot.start : slot.end] / slot.gain, deviation / slot.gain
                ),
                scaled_down=slot.scaled_share(state),
            )
            for slot in layout.lay_out(settings)
        ]
        return cls(figures, int(state[layout.SILOS]))

    def columns(self) -> Mapping[str, Any]:
        """`query`, `measure`, the groups' labels, `estimate`, `low` and `high`, and then the bounds.

        A silo's own answer also has `own` and `own_bounded`. A label is blank in other queries' rows.
        """
        labels, numbers = zip(*map(_table_of, self.figures), strict=True)
        sizes = [len(each["query"]) for each in labels]
        titles = sorted(
            dict.fromkeys(t for each in labels for t in each), key=lambda t: t in ("bin", "quantile")
        )
        texts = {
            title: np.array(
                [
                    cell
                    for each, size in zip(labels, sizes, strict=True)
                    for cell in each.get(title, [""] * size)
                ],
                object,
            )
            for title in titles
        }
        return texts | {name: np.concatenate([each[name] for each in numbers]) for name in numbers[0]}

    def dates(self) -> Mapping[str, Any]:
        return {}


def _table_of(figures: Figures) -> tuple[dict[str, Sequence[str]], dict[str, Any]]:
    query = figures.query
    labelled: dict[str, Sequence[str]] = {"query": [query.name], "measure": [query.measure], **axes(query)}
    labels: dict[str, Sequence[str]] = dict(
        zip(labelled, zip(*product(*labelled.values()), strict=True), strict=True)
    )
    numbers: dict[str, Any] = figures.interval._asdict()
    if figures.own is not None:
        numbers |= {"own": figures.own, "own_bounded": figures.own_bounded}
    stated = {
        "max_groups": query.full_groups,
        "max_rows": query.max_rows or 1,
        "scaled_down": round(figures.scaled_down, 3),
    }
    return labels, numbers | {name: np.full(len(labels["query"]), value) for name, value in stated.items()}
