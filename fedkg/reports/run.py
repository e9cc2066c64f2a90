"""What came of a job: all that a report is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedkg.engine.history import StepRecord
from fedkg.errors import InputError
from fedkg.privacy.guarantee import Guarantee
from fedkg.task.card import ModelCard
from fedkg.task.context import Context
from fedkg.task.gain import Gain
from fedkg.task.query import QueryTask, query_task
from fedkg.task.registry import get_task
from fedkg.task.result import Result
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
    gains: Mapping[str, Gain] = field(default_factory=dict)
    """Each silo's gain over fitting alone, where it was measured."""
    synthetic: bool = False
    number: int | None = None
    """The job's. A simulation has none."""
    finished: bool = True
    date: datetime = field(default_factory=lambda: datetime.now(UTC))
    silos: Sequence[str] = ()
    """The names of all that took part."""

    @property
    def cards(self) -> dict[str, ModelCard]:
        return {name: model.card for name, model in self.models.items()}

    @property
    def answer(self) -> Result:
        """A private statistics job's table of results, from what was released alone."""
        task = query_task(self.task)
        if self.state is None:
            raise InputError(f"the method {self.method} releases nothing; each silo's model has its figures")
        return task.answer(self.context, self.state)

    def answer_path(self, folder: Path) -> Path | None:
        """Where `simulate` and `demo` write `answer`, if the job has one."""
        has_one = isinstance(get_task(self.task), QueryTask) and self.state is not None
        return folder / f"{self.task}.csv" if has_one else None
