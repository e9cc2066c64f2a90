"""What a server answers from."""

import threading
from dataclasses import dataclass
from typing import Any, Protocol, Self

from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.task.base import Task
from fedkg.task.model import Model


class Unavailable(Exception):
    """Its message is for the caller, and so says nothing of the data."""


@dataclass(frozen=True)
class Loaded:
    version: int
    model: Model
    table: Any | None
    """The histories, for requests that bring none."""
    table_error: Exception | None = None
    """What such a request gets if there is no table."""


class Source(Protocol):
    def get(self) -> Loaded:
        """Raises `Unavailable` while there is no model."""


class FixedModel:
    """One model and table, less the units that the model's silo, if it is in one, has forgotten by now."""

    def __init__(self, task: Task, model: Model, table: Any | None) -> None:
        self._task, self._model, self._table = task, model, table
        self._erased, self._lock = 0, threading.Lock()

    @classmethod
    def opened(cls, task: Task, model: Model, history: Any | None, options: ReadOptions) -> Self:
        if history is None:
            return cls(task, model, None)
        read = task.endpoint().read_history
        return cls(task, model, read(model, history, options) if read else task.read(history, options))

    def get(self) -> Loaded:
        with self._lock:
            model = self._model.current()
            if self._table is None:
                cause = "this server has no histories; send `history`, or start the server with --history"
                return Loaded(1, model, None, InputError(cause))
            if model.erasures and model.erasures.count != self._erased:
                self._table = self._task.without(self._table, model.erasures.contains)
                self._erased = model.erasures.count
            return Loaded(1, model, self._table)
