"""The privacy unit: what differential privacy hides."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Unit:
    """One user or series. `rows` are the same whichever other units the silo holds."""

    id: str
    rows: Mapping[str, NDArray[Any]]
