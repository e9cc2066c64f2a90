"""Which data sets may hold the same users or series, and in which of them an id means the same one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedkg.tables.names import key
from fedkg.task.query import reader_of


@dataclass(frozen=True)
class IdSpace:
    dataset: str
    kind: str | None
    """What the units are, as in "user". None means that they could be anything."""
    column: str | None
    """The table's column of ids, whatever its spelling. None means that ids do not outlast an export."""

    @classmethod
    def of(cls, dataset: str, task: str, options: Mapping[str, Any], kind: str | None = None) -> "IdSpace":
        """From a registration. `kind` is the operator's declaration, which overrides the task's."""
        declared, title = reader_of(task, options).unit_identity(options.get("columns", {}))
        return cls(dataset, kind or declared, "+".join(map(key, title.split("+"))) if title else None)

    def overlaps(self, other: "IdSpace") -> bool:
        """Whether a unit may be in both. Only declared kinds that differ rule it out."""
        return (
            self.kind is None
            or other.kind in (None, self.kind)
            or self.dataset == other.dataset
            or self.shares_ids_with(other)
        )

    def shares_ids_with(self, other: "IdSpace") -> bool:
        return self.column is not None and self.column == other.column
