"""What came of a job: all that a report is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedkg.engine.history import StepRecord
from fedkg.privacy.guarantee import Guarantee
from fedkg.task.card import ModelCard
from fedkg.task.context import Context
from fedkg.task.stage import State


@dataclass(frozen=True, kw_only=True)
class Run:
    task: str
    method: str
    context: Context
    state: State | None = None
    history: Sequence[StepRecord] = ()
    lost_share: float = 0.0
    """The part of the budget that went on lost steps."""
    guarantee: Guarantee | None = None
    tables: Mapping[str, Any] = field(default_factory=dict)
    """By silo, like the models. The coordinator has none of them."""
    models: Mapping[str, Any] = field(default_factory=dict)
    synthetic: bool = False

    @property
    def cards(self) -> dict[str, ModelCard]:
        return {name: model.card for name, model in self.models.items()}
