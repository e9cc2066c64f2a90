"""Lays a chart out: SVG paths in thousandths of the box, and labels in percent."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedkg.reports.charts import COLOURS, INK, Bars, Mark, Plot

Array = NDArray[Any]
_MARGIN = 0.04


class Tick(NamedTuple):
    percent: float
    text: str


class Path(NamedTuple):
    classes: str
    data: str
    width: float


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[ArrayLike | None]) -> "Scale":
        flat = np.concatenate([np.zeros(0), *(np.ravel(each) for each in values if each is not None)])
        finite = flat[np.isfinite(flat)]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
        is_point = high - low <= 1e-6 * max(abs(low), abs(high))
        margin = abs(high) / 10 or 1 if is_point else (high - low) * _MARGIN
        return cls(low - margin, high + margin)

    def share(self, values: ArrayLike) -> Array:
        return np.asarray((np.asarray(values, float) - self.low) / (self.high - self.low))

    def percent(self, value: float) -> float:
        return round(float(100 * self.share(value).clip(0, 1)), 2)

    def ticks(self, most: int, least_step: float = 0) -> list[Tick]:
        """At multiples of 1, 2 or 5 times a power of ten."""
        rough = max((self.high - self.low) / most, least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        values = step * np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1) + 0.0
        return [Tick(self.percent(value), _short(value, step)) for value in values.tolist()]


def _short(value: float, step: float) -> str:
    for size, suffix in (1e9, "bn"), (1e6, "m"), (1e3, "k"):
        if value and size <= step < 1e13:
            return f"{value / size:,.0f}{suffix}"
    return f"{value:,.{max(-math.floor(math.log10(step)), 0)}f}" if 1e-5 < step < 1e13 else f"{value:.3g}"


def colour_class(colour: int) -> str:
    return "ink" if colour == INK else f"c{(colour - 1) % COLOURS + 1}" if colour else "grey"


@dataclass(frozen=True)
class Drawing:
    paths: Sequence[Path]
    x_ticks: Sequence[Tick] = ()
    y_ticks: Sequence[Tick] = ()


def draw(plot: Plot) -> Drawing:
    if plot.frame:
        x, y = Scale(*plot.frame[:2]), Scale(*plot.frame[2:])
        return Drawing([path for mark in plot.marks for path in _paths(mark, x, y)])
    x = Scale(-0.5, len(plot.x_names) - 0.5) if plot.x_names else Scale.around([m.x for m in plot.marks])
    if plot.x_kind == "day" and x.high - x.low < 3:
        x = Scale((middle := round((x.low + x.high) / 2)) - 1.5, middle + 1.5)
    heights = [values for mark in plot.marks for values in (mark.y, mark.top)]
    y = Scale.around([*heights, 0 if plot.from_zero else None])
    return Drawing(
        [path for mark in plot.marks for path in _paths(mark, x, y)], _x_ticks(plot, x), y.ticks(5)
    )


def _x_ticks(plot: Plot, x: Scale) -> list[Tick]:
    if not plot.x_names and plot.x_kind != "day":
        return x.ticks(5, 1 if plot.x_kind == "whole" else 0)
    # Names and dates are long, so each has a third or half of the axis.
    count = 3 if plot.x_names else 2
    places = np.unique(
        np.round(x.low + (np.arange(count) + 0.5) / count * (x.high - x.low)).astype(int)
    ).tolist()
    return [
        Tick(x.percent(at), plot.x_names[at] if plot.x_names else str(np.datetime64(at, "D")))
        for at in places
    ]


def _paths(mark: Mark, across: Scale, up: Scale) -> Iterator[Path]:
    top = mark.y if mark.top is None else mark.top
    shares = np.array(np.broadcast_arrays(across.share(mark.x), 1 - up.share(mark.y), 1 - up.share(top)))
    shares, classes = shares.reshape(3, -1), f"{mark.kind} {colour_class(mark.colour)}"
    # An unbounded range runs to the edge of the box.
    present = ~np.isnan(shares).any(0) if mark.kind == "ranges" else np.isfinite(shares).all(0)
    points = np.round(1000 * np.nan_to_num(shares).clip(-9, 9)).astype(int).T
    if mark.kind == "dots":
        sizes = np.broadcast_to(np.round(np.asarray(mark.size, float) * 2) / 2, len(points))
        present &= (np.abs(shares - 0.5) <= 0.5).all(0)
        for size in np.unique(sizes[present]).tolist():
            # A line of no length with round caps stays a circle however the box is stretched.
            dots = np.unique(points[present & (sizes == size), :2], axis=0)
            yield Path(classes, "".join(f"M{x} {y}h0" for x, y in dots.tolist()), size)
    elif mark.kind == "ranges":
        yield Path(classes, "".join(f"M{x} {y}V{end}" for x, y, end in points[present].tolist()), 2)
    else:
        runs = np.split(points[present], np.flatnonzero(np.diff(np.flatnonzero(present)) > 1) + 1)
        if mark.kind == "band":
            runs = [np.vstack([run, run[::-1, [0, 2, 1]]]) for run in runs]
        lines = ("M" + " ".join(f"{x} {y}" for x, y, _ in run.tolist()) + "h0" for run in runs if len(run))
        yield Path(classes, "".join(lines), 2)


def bars_scale(chart: Bars) -> Scale:
    return Scale.around([0, *(bar.value for bar in chart.bars), *(bar.interval for bar in chart.bars)])
