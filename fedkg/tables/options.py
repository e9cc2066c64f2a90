"""How to read a user's table."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from fedkg.settings import Settings


class ReadOptions(Settings):
    columns: dict[str, str] = Field(default_factory=dict)
    """Our name for a column -> the table's."""
    date_format: str | None = None
    timezone: str | None = None
    encoding: str | None = None
    preset: Literal["foursquare", "snap", "m5"] | None = None
    calendar: Path | None = None
