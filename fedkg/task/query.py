"""A task that answers questions about a table, instead of training a model on it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fedkg.errors import InputError
from fedkg.task.base import ModelT, SettingsT, TableT, Task
from fedkg.task.registry import get_task

if TYPE_CHECKING:
    from fedkg.task.base import ColumnKind
    from fedkg.task.context import Context
    from fedkg.task.result import Result
    from fedkg.task.stage import State


class QueryTask(Task[SettingsT, None, TableT, ModelT]):
    """Its jobs may also name a data set that is registered for another task, if the silo's policy allows.

    A silo keeps each job's answer, apart from the data set's models, and runs `fit` only when its operator
    asks to see one.
    """

    @abstractmethod
    def borrow(self, owner: Task, table: Any) -> TableT:
        """A table that `owner` read, as this task's."""

    @abstractmethod
    def wanted_columns(self, settings: SettingsT) -> Sequence[tuple[str, ColumnKind]]:
        """A silo that registered no such column refuses the job, so that it pays for no empty answer."""

    @abstractmethod
    def expected_errors(
        self, context: Context[SettingsT, None], deviations: Mapping[str, float]
    ) -> list[str]:
        """Lines for the dry run. `deviations` has, by stage, the noise in the mean of its totals."""

    @abstractmethod
    def answer(self, context: Context[SettingsT, None], state: State) -> Result:
        """From what was released alone."""

    @abstractmethod
    def own_answer(self, model: ModelT) -> Result:
        """With the silo's own figures beside the consortium's."""

    def registered_reader(self, options: Mapping[str, Any]) -> Task:
        """The task that reads a data set which is registered for this one."""
        return self


def query_task(name: str) -> QueryTask:
    if not isinstance(task := get_task(name), QueryTask):
        raise InputError(f"a {name} job trains a model, and has no table of results")
    return task


def reader_of(task: str, options: Mapping[str, Any]) -> Task:
    """The task whose columns and units a registered data set has."""
    found = get_task(task)
    return found.registered_reader(options) if isinstance(found, QueryTask) else found
