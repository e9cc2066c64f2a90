"""What came of a job: all that a report is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedkg.guarantee import Guarantee
from fedkg.history import StepRecord
from fedkg.models import ModelCard
from fedkg.tasks.interface import Context
from fedkg.track import State


@dataclass(frozen=True, kw_only=True)
class Run:
    task: str
    method: str
    context: Context
    state: State | None = None
    history: Sequence[StepRecord] = ()
    guarantee: Guarantee | None = None
    tables: Mapping[str, Any] = field(default_factory=dict)
    """By silo, like the next two. The coordinator has none of them."""
    models: Mapping[str, Any] = field(default_factory=dict)
    cards: Mapping[str, ModelCard] = field(default_factory=dict)
    synthetic: bool = False
