"""What reading did with a table's rows. Like all counts, these stay inside the silo."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedkg.tables.options import ReadOptions


@dataclass
class ReadStats:
    rows: int = 0
    """Data rows read, including those set aside."""
    set_aside: Counter[str] = field(default_factory=Counter)
    noted: Counter[str] = field(default_factory=Counter)
    """Anomalies in rows that were kept."""
    ignored_columns: tuple[str, ...] = ()
    unfit_for_jobs: str | None = None
    """Why, in this layout, one unit's rows could change another's. No silo may register such a table."""

    def summary(self, options: ReadOptions, noted: Mapping[str, int]) -> dict[str, Any]:
        """The part of `data check` that is the same for every task."""
        return {
            "columns": options.columns,
            "ignored_columns": list(self.ignored_columns),
            "format": options.model_dump(
                mode="json", exclude={"columns", "kinds", "joined"}, exclude_none=True
            ),
            "set_aside": dict(self.set_aside),
            "noted": dict(self.noted + Counter(noted)),
        }
