"""The student's layout. It is fitted to a silo's rows, so only the personal track may use it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedkg.tables.names import key
from fedkg.tables.options import Kind
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.series import Column, Layout
from fedkg.tasks.sales.config import Settings
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.splits import Rows

_ROWS_LOOKED_AT = 100_000
_MAX_VALUES = 32
_MAX_INDICATORS = 128


def _sample(table: SalesTable) -> SalesTable:
    share = _ROWS_LOOKED_AT / max(len(table), 1)
    return table if share >= 1 else table.select(np.random.default_rng(0).random(len(table)) < share)


def student_layout(tables: Sequence[SalesTable], settings: Settings) -> Layout:
    """The shared columns as the teacher has them, then every other column, text by its commonest values."""
    shared = Layout.shared(settings)
    samples = [_sample(table) for table in tables]
    names = {key(name): name for table in tables for name in table.kinds}
    names |= {key(column.name): column.name for column in shared.columns if key(column.name) in names}
    kinds: dict[str, Kind] = {
        name: "text" if any(table.find(name) in table.texts for table in tables) else "number"
        for name in names.values()
    }
    kinds |= {column.name: column.kind for column in shared.columns if column.name in kinds}
    texts = [name for name, kind in kinds.items() if kind == "text"]
    most = max(min(_MAX_VALUES, _MAX_INDICATORS // max(len(texts), 1)), 1)
    own = []
    for name, kind in kinds.items():
        ahead = settings.is_known_ahead(name)
        if kind == "text":
            counts = Counter(
                text.casefold() for table in samples for text in table.column(name, kind) if text
            )
            values = tuple(sorted(text for text, _ in counts.most_common(most)))
            own.append(Column(name=name, kind=kind, ahead=ahead, values=values))
        elif all(column.name != name for column in shared.columns):
            own.append(Column(name=name, kind=kind, ahead=ahead))
    return Layout(frequency=shared.frequency, horizon=shared.horizon, columns=(*shared.columns, *own))


def with_closures(layout: Layout, table: SalesTable) -> Layout:
    """Note the known-ahead values with which no series sells, for series that have yet to meet them."""
    sample = _sample(table)
    sample = sample.select(np.isfinite(sample.sales))
    unsold = sample.sales <= 0
    channels = layout.encode(Rows(sample, layout).cells, len(sample), ahead=True).T

    def closes(rows: Array) -> bool:
        """Nearly always, and too often to be chance."""
        return bool(rows.any() and unsold[rows].mean() >= 0.99 and unsold.mean() ** rows.sum() < 1e-6)

    on = [(i, True) for i, values in enumerate(channels) if closes(values > 0.5)]
    # An indicator is also off for a blank or a value never seen, so only numbers can close by being off.
    off = [(i, False) for i, values in enumerate(channels) if layout.ahead_numbers[i] and closes(values == 0)]
    return layout.model_copy(update={"closures": (*on, *off)})
