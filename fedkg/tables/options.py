"""How to read a user's table."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedkg.service.settings import Settings
from fedkg.task.options import check_read_option

Kind = Literal["number", "text"]


class ReadOptions(Settings):
    """What is left out is worked out from the table, and returned in that table's `options`.

    Each installed task may declare more options, in `Task.read_options`.
    """

    model_config = ConfigDict(extra="allow")

    columns: dict[str, str] = Field(default_factory=dict)
    """Our name for a column -> the table's."""
    kinds: dict[str, Kind] = Field(default_factory=dict)
    """The types of further columns, by our names for them."""
    date_format: str | None = None
    timezone: str | None = None
    encoding: str | None = None
    separator: str | None = Field(default=None, pattern=r"^[\t !#-/:-@^|~]$")
    decimal: Literal[".", ","] | None = None
    header_row: int | None = Field(default=None, ge=0)
    """Counted from 1; 0 for a file that has no header."""
    sheet: str | None = None
    joined: dict[str, "ReadOptions"] | None = None
    """What was settled for each further table that a task read, by its path."""

    @property
    def registered(self) -> bool:
        """Whether these were stored from an earlier read, and not typed: no command takes `header_row`."""
        return bool(self.columns and self.decimal and "header_row" in self.model_fields_set)

    @model_validator(mode="after")
    def _check_task_options(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            check_read_option(name, value)
        return self
