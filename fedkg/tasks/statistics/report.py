"""The report's charts and tables. Labels are users' text, so none is read as mathematics or markup."""

import math
from collections.abc import Mapping
from itertools import islice, product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedkg.reports.section import Section
from fedkg.tasks.statistics.common.estimates import Estimates, Figures, axes
from fedkg.tasks.statistics.config import Bins, Query, Time
from fedkg.tasks.statistics.wording import bound_text, figure_text

_MAX_SERIES, _MAX_TICKS, _MAX_POINTS, _MAX_ROWS, _MAX_LABEL = 6, 24, 200, 24, 28


def released_sections(estimates: Estimates) -> list[Section]:
    return [
        Section(
            title=each.query.name,
            figure=_chart(each),
            paragraphs=[_meaning(each, estimates.silos), _bound(each), *_left_out(each)],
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
        rows=[[*labels, *map(figure_text, row)] for labels, row in lines],
        paragraphs=[f"{note}A silo's own figures have no noise and no bound."],
    )


def _meaning(figures: Figures, silos: int) -> str:
    quantity = _quantity(figures.query)
    return (
        f"{quantity[0].upper()}{quantity[1:]} in {silos} silos together. "
        "Each bar is a 95% interval for the bounded true value: what the users who could pay for this job "
        "would give with no noise, under the bound below."
    )


def _bound(figures: Figures) -> str:
    scaled = f" About {figures.scaled_down:.0%} of users were scaled down; this too is noised."
    can_scale = figures.query.measure != "users" or figures.query.full_groups < figures.query.groups
    return bound_text(figures.query) + scaled * can_scale


def _left_out(figures: Figures) -> list[str]:
    notes = []
    series, points = _shape(figures.query)
    if series > _MAX_SERIES or points > _MAX_POINTS:
        notes.append(
            f"The chart shows {min(series, _MAX_SERIES)} of {series:,} series, "
            f"and {min(points, _MAX_POINTS)} of {points:,} points in each. The CSV has them all."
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


def _chart(figures: Figures) -> Figure:
    """One series for each combination of the other labels. Of many, the largest or best known are drawn."""
    query, labelled = figures.query, axes(figures.query)
    order = _chart_axes(query)
    *others, along = order or [""]
    cube = np.array(figures.interval).reshape(3, *map(len, labelled.values()))
    cube = cube.transpose(0, *(1 + list(labelled).index(title) for title in order))
    estimate, low, high = cube.reshape(3, *_shape(query))[..., :_MAX_POINTS]
    interest = (low - high if query.is_ratio else np.abs(estimate)).sum(1)
    chosen = np.sort(np.argsort(-interest, kind="stable")[:_MAX_SERIES])
    names = [
        ", ".join(f"{_short(title)} {_short(label)}" for title, label in zip(others, labels, strict=True))
        for labels in product(*(labelled[title] for title in others))
    ]
    figure = Figure(figsize=(8.6, 3.4), layout="constrained")
    plot, ticks = figure.add_subplot(), list(labelled.get(along, ["all"]))[:_MAX_POINTS]
    marks = []
    for rank, series in enumerate(chosen):
        at = np.arange(len(ticks)) + 0.6 * ((rank + 0.5) / len(chosen) - 0.5)
        if not query.is_ratio and len(chosen) == 1:
            plot.bar(at, estimate[series], color="C0", alpha=0.25)
        elif query.by and isinstance(query.by[-1], Time | Bins):
            plot.plot(at, estimate[series], color=f"C{rank}", linewidth=0.7, alpha=0.4)
        plot.vlines(at, low[series], high[series], color=f"C{rank}", linewidth=1.4, alpha=0.75)
        marks += plot.plot(at, estimate[series], "o", color=f"C{rank}", markersize=3.5)
    step = math.ceil(len(ticks) / _MAX_TICKS)
    shown = [*map(_short, ticks[::step])]
    slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if len(shown) * max(map(len, shown)) > 70 else {}
    plot.set_xticks(range(0, len(ticks), step), shown, parse_math=False, **slant)
    plot.set_xlim(-0.6, len(ticks) - 0.4)
    plot.set_xlabel(_short(query.of.name if query.of and along == "bin" else along), parse_math=False)
    plot.set_ylabel(_short(_quantity(query)), parse_math=False)
    if not query.is_ratio:
        plot.axhline(0, color="0.7", linewidth=0.8, zorder=0)
    plot.spines[["top", "right"]].set_visible(False)
    if others:
        legend = figure.legend(
            marks, [names[series] for series in chosen], loc="outside right upper", frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _short(label: str) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in label)
    return text if len(text) <= _MAX_LABEL else f"{text[: _MAX_LABEL - 3]}..."
