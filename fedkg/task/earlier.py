"""The finished job that another one starts from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

from fedkg.task.context import Context, PublicT, SettingsT
from fedkg.task.stage import State


@dataclass(frozen=True, kw_only=True)
class Earlier(Generic[SettingsT, PublicT]):
    """It has the same task, but may have other settings and another public table."""

    context: Context[SettingsT, PublicT]
    state: State
    units: float
    """The mean released count of units in its steps."""
    deviations: Mapping[str, float]
    """By stage: a bound on the noise's deviation in the mean of its totals, in units of the clip."""
