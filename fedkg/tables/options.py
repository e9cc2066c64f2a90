"""How to read a user's table."""

from pathlib import Path
from typing import Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from fedkg.service.settings import Settings
from fedkg.tables.names import same_column, snake_case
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
    query: str | None = None
    """For a database: a SELECT statement, or a table's name."""
    password_file: str | None = None
    """Holds the database's password."""
    found_elsewhere: frozenset[str] = Field(default=frozenset(), exclude=True)
    """Those of `columns` that the catalogue has, and that a table read beside it may therefore lack."""

    @field_validator("password_file", mode="before")
    @classmethod
    def _absolute(cls, path: object) -> object:
        return str(Path(path).absolute()) if isinstance(path, str | Path) else path

    joined: dict[str, "ReadOptions"] | None = None
    """What was settled for each further table that a task read, by its path."""

    @property
    def registered(self) -> bool:
        """Whether these were stored from an earlier read, and not typed: no command takes `header_row`."""
        return bool(self.columns and self.decimal and "header_row" in self.model_fields_set)

    def without_unused(self, settled: "ReadOptions") -> Self:
        """Less the names of columns that only the catalogue had, given what a table's reading `settled`."""
        columns = {
            ours: theirs
            for ours, theirs in self.columns.items()
            if snake_case(ours) not in self.found_elsewhere
            or same_column(theirs, settled.columns.get(snake_case(ours), ""))
        }
        return self.model_copy(update={"columns": columns})

    @model_validator(mode="after")
    def _check_task_options(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            check_read_option(name, value)
        return self
