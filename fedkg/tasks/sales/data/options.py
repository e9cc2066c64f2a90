"""The reader options that the sales task declares, with their types."""

from pathlib import Path
from typing import Literal, Self

from fedkg.service.settings import Settings
from fedkg.tables.options import ReadOptions
from fedkg.tasks.sales.config import Frequency

Missing = Literal["zero", "unknown"]


class SalesOptions(Settings):
    frequency: Frequency | None = None
    sum_from: Frequency | None = None
    orders: bool = False
    missing: Missing | None = None
    wide: Literal["periods", "series"] | None = None
    series: str | None = None
    start_date: str | None = None
    totals: Literal["skip", "keep"] | None = None
    join: tuple[Path, ...] = ()
    preset: str | None = None
    calendar: Path | None = None
    registered: bool = False
    """See `ReadOptions.registered`. It is not an option."""

    @classmethod
    def of(cls, options: ReadOptions) -> Self:
        given = {name: value for name in cls.model_fields if (value := getattr(options, name, None))}
        if isinstance(given.get("join"), str | Path):
            given["join"] = [given["join"]]
        return cls.parse(given, "options")
