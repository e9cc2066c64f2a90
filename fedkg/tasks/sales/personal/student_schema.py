"""The student's schema. It is fitted to a silo's rows, so only the personal track may use it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedkg.tables.names import key
from fedkg.tables.options import Kind
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.series import Column, FeatureSchema
from fedkg.tasks.sales.config import SalesSettings
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal.splits import SeriesLoader

_SAMPLE_ROWS = 100_000
_MAX_VOCABULARY, _MAX_INDICATORS = 32, 128  # For one text column, and for all of them.


def _sample(table: SalesTable) -> SalesTable:
    share = _SAMPLE_ROWS / max(len(table), 1)
    return table if share >= 1 else table.select(np.random.default_rng(0).random(len(table)) < share)


def student_schema(tables: Sequence[SalesTable], settings: SalesSettings) -> FeatureSchema:
    """The shared columns as the teacher has them, then every other column, with a vocabulary for text."""
    shared = FeatureSchema.shared(settings)
    samples = [_sample(table) for table in tables]
    names = {key(name): name for table in tables for name in table.kinds}
    names |= {key(column.name): column.name for column in shared.columns if key(column.name) in names}
    kinds: dict[str, Kind] = {
        name: "text" if any(table.find(name) in table.texts for table in tables) else "number"
        for name in names.values()
    }
    kinds |= {column.name: column.kind for column in shared.columns if column.name in kinds}
    texts = [name for name, kind in kinds.items() if kind == "text"]
    size = max(min(_MAX_VOCABULARY, _MAX_INDICATORS // max(len(texts), 1)), 1)
    own = []
    for name, kind in kinds.items():
        ahead = settings.is_known_ahead(name)
        if kind == "text":
            counts = Counter(
                text.casefold() for table in samples for text in table.column(name, kind) if text
            )
            values = tuple(sorted(text for text, _ in counts.most_common(size)))
            own.append(Column(name=name, kind=kind, ahead=ahead, values=values))
        elif all(column.name != name for column in shared.columns):
            own.append(Column(name=name, kind=kind, ahead=ahead))
    return FeatureSchema(frequency=shared.frequency, horizon=shared.horizon, columns=(*shared.columns, *own))


def with_closures(schema: FeatureSchema, table: SalesTable) -> FeatureSchema:
    """Find the known-ahead values with which no series sells, for series that have not had them yet."""
    sample = _sample(table)
    sample = sample.select(np.isfinite(sample.sales))
    unsold = sample.sales <= 0
    channels = schema.encode(SeriesLoader(sample, schema).cells, len(sample), ahead=True).T
    numeric = schema.is_numeric(ahead=True)

    def is_closure(rows: Array) -> bool:
        """Whether these rows nearly always have no sales, and too often for it to be chance."""
        return bool(rows.any() and unsold[rows].mean() >= 0.99 and unsold.mean() ** rows.sum() < 1e-6)

    on = [(i, True) for i, values in enumerate(channels) if is_closure(values > 0.5)]
    # An indicator is also off for a blank or a value never seen, so only a number's zero can mean closed.
    off = [(i, False) for i, values in enumerate(channels) if numeric[i] and is_closure(values == 0)]
    return schema.model_copy(update={"closures": (*on, *off)})
