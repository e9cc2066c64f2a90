"""What a chart shows. `drawing.py` lays it out.

The marks become SVG that stretches with the page, and every label stays HTML text. So labels keep their size
on a phone, wrap when they are long, and use the reader's fonts and theme.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike

COLOURS = 8
"""Colours are numbered from 1, and repeat after so many."""
GREY, INK = 0, -1
MAP_ASPECT = 4 / 3


@dataclass(frozen=True)
class Mark:
    """Points that are not finite are left out, and break a line or a band."""

    kind: Literal["line", "dots", "band", "ranges"]
    x: ArrayLike
    y: ArrayLike
    top: ArrayLike | None = None
    """For a band or ranges, which run from `y` up to this."""
    size: ArrayLike = 5
    """For dots: the diameter in pixels, of all or of each."""
    colour: int = 1
    label: str = ""
    """For the section's legend."""


@dataclass(frozen=True, kw_only=True)
class Plot:
    title: str
    marks: Sequence[Mark]
    x_label: str = ""
    y_label: str = ""
    x_kind: Literal["number", "whole", "day"] = "number"
    """A day is counted from 1970."""
    x_names: Sequence[str] = ()
    """If given, the labels of x = 0, 1, 2 and so on."""
    from_zero: bool = False
    frame: tuple[float, float, float, float] | None = None
    """Makes it a map, with no axes: left, right, bottom and top, for a box of `MAP_ASPECT`."""


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    interval: tuple[float, float] | None = None
    """With one, the value is drawn as a dot on it."""
    colour: int = 1


@dataclass(frozen=True, kw_only=True)
class Bars:
    """One row for each bar, on one scale that includes zero."""

    title: str
    bars: Sequence[Bar]
