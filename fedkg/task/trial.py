"""A task's trial: what a silo's personal model and one that it fits alone answer for held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fedkg.task.context import Context
from fedkg.task.stage import State

Array = NDArray[Any]
MIN_UNITS = 3
"""With fewer, a part has no interval and is left out."""


@dataclass(frozen=True)
class Joined:
    """What a silo has from joining."""

    context: Context
    state: State
    model: Any
    """Its personal model, fitted on the whole table."""
    took_part: bool = True
    """Whether the state has learnt from the silo's own rows."""


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """Each array has one entry for each held-out row."""

    name: str
    """Of the whole or the slice, as in "new places"."""
    unit: Array
    truth: Array
    joined: Array
    alone: Array

    def where(self, name: str, chosen: Array) -> "Outcomes":
        arrays = {each: getattr(self, each)[chosen] for each in ("unit", "truth", "joined", "alone")}
        return Outcomes(name=name, **arrays)


@dataclass(frozen=True, kw_only=True)
class Trial:
    metric: str
    meaning: str
    higher_is_better: bool
    explanation: str
    """What the metric means, and which rows were held out."""
    score: Callable[[Array, Array], float]
    """(truth, answers). NaN where the rows are too few."""
    parts: Sequence[Outcomes]
    """The whole, then the slices. Empty for a silo with too little to hold out."""
    is_share: bool = False
    """Whether the metric is the mean of hits and misses."""
    fit_noise: float = 0
    """The relative deviation between two equally good fits, which all units share."""
