"""The report's charts and tables."""

import math
from collections.abc import Mapping
from itertools import islice, product

import numpy as np

from fedkg.reports.charts import Bar, Bars, Mark, Plot
from fedkg.reports.section import Figure, Section
from fedkg.tasks.statistics.common.estimates import Estimates, Figures, axes
from fedkg.tasks.statistics.common.intervals import Floats
from fedkg.tasks.statistics.config import Bins, Query, Time
from fedkg.tasks.statistics.wording import bound_text, figure_text

_MAX_SERIES, _MAX_POINTS, _MAX_BARS, _MAX_ROWS = 6, 200, 30, 24


def released_sections(estimates: Estimates) -> list[Section]:
    return [
        Section(
            title=each.query.name,
            lead=[_meaning(each, estimates.silos)],
            charts=_charts(each),
            paragraphs=[_bound(each), *_left_out(each)],
        )
        for each in estimates.figures
    ]


def silo_sections(silos: Mapping[str, Estimates]) -> list[Section]:
    queries = zip(*(estimates.figures for estimates in silos.values()), strict=True)
    return [own_section(dict(zip(silos, figures, strict=True))) for figures in queries]


def own_section(silos: Mapping[str, Figures]) -> Section:
    first = next(iter(silos.values()))
    labelled, count = axes(first.query), len(first.interval.estimate)
    own = [each.own for each in silos.values() if each.own is not None]
    numbers = np.column_stack([*first.interval, *own])
    lines = islice(zip(product(*labelled.values()), numbers, strict=True), _MAX_ROWS)
    note = f"These are the first {_MAX_ROWS} of {count:,} rows; the CSV has them all. " * (count > _MAX_ROWS)
    return Section(
        title=f"{first.query.name}: all silos, and each one's exact figures",
        columns=[*labelled, "all silos", "95% low", "95% high", *silos],
        rows=[[*labels, *map(Figure, map(figure_text, row))] for labels, row in lines],
        paragraphs=[f"{note}A silo's own figures have no noise and no bound."],
    )


def _meaning(figures: Figures, silos: int) -> str:
    quantity = _quantity(figures.query)
    return (
        f"{quantity[0].upper()}{quantity[1:]} in {silos} silos together. Each estimate has a 95% interval "
        "for the true value: what the users who could pay for this job would give with no noise, under the "
        "bound below. A narrower interval is more certain."
    )


def _bound(figures: Figures) -> str:
    scaled = f" About {figures.scaled_down:.0%} of users were scaled down; this too is noised."
    can_scale = figures.query.measure != "users" or figures.query.full_groups < figures.query.groups
    return bound_text(figures.query) + scaled * can_scale


def _left_out(figures: Figures) -> list[str]:
    notes = []
    series, points = _shape(figures.query)
    most = _most_points(figures.query)
    if series > _MAX_SERIES or points > most:
        notes.append(
            f"The chart shows {min(series, _MAX_SERIES)} of {series:,} series, "
            f"and {min(points, most)} of {points:,} points in each. The CSV has them all."
        )
    if blank := int(np.isnan(figures.interval.estimate).sum()):
        notes.append(f"{blank:,} estimates are blank, because their groups cannot be told from empty ones.")
    return notes


def _quantity(query: Query) -> str:
    if query.of is None or query.measure == "histogram":
        return "distinct users" if query.measure == "users" else "rows"
    return f"{query.measure} of {query.of.name}"


def _chart_axes(query: Query) -> list[str]:
    """The label columns, with the one that runs along the chart last."""
    titles = list(axes(query))
    return [titles[-1], *titles[:-1]] if query.measure == "quantiles" else titles


def _shape(query: Query) -> tuple[int, int]:
    *series, points = [len(axes(query)[title]) for title in _chart_axes(query)] or [1]
    return math.prod(series), points


def _is_ordered(query: Query) -> bool:
    return query.measure == "histogram" or bool(query.by and isinstance(query.by[-1], Time | Bins))


def _most_points(query: Query) -> int:
    return _MAX_POINTS if _is_ordered(query) else _MAX_BARS


def _charts(figures: Figures) -> list[Plot | Bars]:
    """One for each combination of the other labels. Of many, the largest or best known are drawn."""
    query, labelled = figures.query, axes(figures.query)
    order = _chart_axes(query)
    *others, along = order or [""]
    cube = np.array(figures.interval).reshape(3, *map(len, labelled.values()))
    cube = cube.transpose(0, *(1 + list(labelled).index(title) for title in order)).reshape(3, *_shape(query))
    estimate, low, high = cube
    interest = np.nan_to_num(low - high if query.is_ratio else np.abs(estimate), neginf=-1e300)
    names = [
        ", ".join(f"{title} {label}" for title, label in zip(others, labels, strict=True))
        for labels in product(*(labelled[title] for title in others))
    ]
    labels, quantity = labelled.get(along, ["all"]), _quantity(query)
    along = query.of.name if query.of and along == "bin" else along
    charts: list[Plot | Bars] = []
    for series in _highest(interest.sum(1), _MAX_SERIES):
        title = names[series] or quantity[0].upper() + quantity[1:]
        if _is_ordered(query):
            y, bottom, top = cube[:, series, :_MAX_POINTS]
            x = np.arange(len(y))
            marks = [
                Mark("ranges", x, bottom, top, label="95% interval"),
                Mark("dots", x, y, size=6, label="estimate"),
            ]
            charts.append(
                Plot(
                    title=title,
                    marks=marks,
                    x_names=labels[: len(y)],
                    x_label=along,
                    from_zero=not query.is_ratio,
                )
            )
        else:
            bars = [_bar(labels[at], *cube[:, series, at]) for at in _highest(interest[series], _MAX_BARS)]
            charts.append(Bars(title=f"{title}, by {along}" if along else title, bars=bars))
    return charts


def _highest(values: Floats, count: int) -> list[int]:
    return sorted(np.argsort(-values, kind="stable")[:count].tolist())


def _bar(label: str, estimate: float, low: float, high: float) -> Bar:
    text = f"{figure_text(estimate)} ({figure_text(low)} to {figure_text(high)})"
    return Bar(label, estimate, text, (low, high))
