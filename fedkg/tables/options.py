"""How to read a user's table."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from fedkg.service.settings import Settings

Kind = Literal["number", "text"]
Frequency = Literal["daily", "weekly", "monthly"]


class ReadOptions(Settings):
    """What is left out is worked out from the table, and returned in that table's `options`."""

    columns: dict[str, str] = Field(default_factory=dict)
    """Our name for a column -> the table's."""
    kinds: dict[str, Kind] = Field(default_factory=dict)
    """The types of a sales table's further columns, by our names for them."""
    date_format: str | None = None
    timezone: str | None = None
    encoding: str | None = None
    separator: str | None = Field(default=None, pattern=r"^[\t !#-/:-@^|~]$")
    decimal: Literal[".", ","] | None = None
    header_row: int | None = Field(default=None, ge=0)
    """Counted from 1; 0 for a preset that has no header."""
    sheet: str | None = None
    frequency: Frequency | None = None
    preset: Literal["foursquare", "snap", "m5"] | None = None
    calendar: Path | None = None
