"""What reading did with a table's rows. Like all counts, these stay inside the silo."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    rows: int = 0
    """Data rows read, including those set aside."""
    set_aside: Counter[str] = field(default_factory=Counter)
    noted: Counter[str] = field(default_factory=Counter)
    """Oddities in rows that were kept."""
    ignored_columns: tuple[str, ...] = ()
