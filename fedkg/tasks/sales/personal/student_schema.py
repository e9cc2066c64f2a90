"""The student's schema. It is fitted to a silo's rows, so only the personal track may use it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedkg.tables.names import key
from fedkg.tables.options import Kind
from fedkg.tasks.sales.common.calendar import MAX_HISTORY_YEARS, Array, Calendar, TimeGrid
from fedkg.tasks.sales.common.panel import Panel
from fedkg.tasks.sales.common.series import Column, FeatureSchema
from fedkg.tasks.sales.config import SalesSettings
from fedkg.tasks.sales.data.table import SalesTable

_SAMPLE_ROWS = 100_000
_MAX_VOCABULARY, _MAX_INDICATORS = 32, 128  # For one text column, and for all of them.
_OFTEN_ZERO = 0.05


def _sample(table: SalesTable) -> SalesTable:
    share = _SAMPLE_ROWS / max(len(table), 1)
    return table if share >= 1 else table.select(np.random.default_rng(0).random(len(table)) < share)


def student_schema(tables: Sequence[SalesTable], settings: SalesSettings) -> FeatureSchema:
    """The shared columns, then every other column, with a vocabulary for text, then the public holidays."""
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
    columns = [column for column in shared.columns if column.name in kinds]
    for name, kind in kinds.items():
        ahead = settings.is_known_ahead(name)
        if kind == "text":
            counts = Counter(
                text.casefold() for table in samples for text in table.column(name, kind) if text
            )
            values = tuple(sorted(text for text, _ in counts.most_common(size)))
            columns.append(Column(name=name, kind=kind, ahead=ahead, values=values))
        elif all(column.name != name for column in shared.columns):
            columns.append(Column(name=name, kind=kind, ahead=ahead, low=-1e300, high=1e300))
    columns = [_with_usual_size(column, samples) for column in columns]
    last = max((int(table.day.max()) for table in tables if len(table)), default=0)
    for country in dict.fromkeys(map(str.upper, settings.holidays)):
        columns += _holiday_columns(country, shared.grid, last)
    return shared.with_columns(columns)


def _with_usual_size(column: Column, samples: Sequence[SalesTable]) -> Column:
    """A discount of 20% means the same in every series, and in one that has had none. A price does not."""
    if column.kind == "text":
        return column
    numbers = np.concatenate([table.column(column.name, "number") for table in samples])
    sizes = np.abs(numbers[np.isfinite(numbers)].clip(column.low, column.high))
    if not sizes.any() or np.mean(sizes == 0) < _OFTEN_ZERO or (sizes[sizes > 0] == 1).all():
        return column
    return column.model_copy(update={"usual": float(np.median(sizes[sizes > 0]))})


def _holiday_columns(country: str, grid: TimeGrid, last_day: int) -> list[Column]:
    """Whether a period has a holiday, and which."""
    from fedkg.tasks.sales.common.public_holidays import holiday_names

    length = MAX_HISTORY_YEARS * grid.year
    calendar = Calendar(grid, int(grid.period(np.array([last_day]))[0]) - length + grid.year, length)
    counts = Counter(name.casefold() for name in holiday_names(country, calendar) if name)
    values = tuple(sorted(name for name, _ in counts.most_common(_MAX_VOCABULARY)))
    return [
        Column(name=f"is a holiday in {country}", kind="number", ahead=True, country=country),
        Column(name=f"holiday in {country}", kind="text", ahead=True, values=values, country=country),
    ]


def with_closures(schema: FeatureSchema, panels: Sequence[Panel]) -> FeatureSchema:
    """Find the known-ahead values with which no series sells, for series that have not had them yet."""
    numeric, unsold = schema.is_numeric(ahead=True), [0, 0]
    rows, without_sales = np.zeros((2, 2, len(numeric)))
    for panel in panels:
        observed = np.isfinite(panel.sales)
        channels, none = schema.channels(panel, ahead=True)[observed], panel.sales[observed] <= 0
        marked = np.stack([channels == 0, channels > 0.5])
        rows, without_sales = rows + marked.sum(axis=1), without_sales + marked[:, none].sum(axis=1)
        unsold = [unsold[0] + none.sum(), unsold[1] + len(none)]
    # Nearly always no sales, and too often for it to be chance.
    closed: Array = (
        (without_sales >= 0.99 * rows) & ((unsold[0] / max(unsold[1], 1)) ** rows < 1e-6) & (rows > 0)
    )
    # An indicator is also off for a blank or a value never seen, so only a number's zero can mean closed.
    closed[0] &= np.array(numeric, bool)
    closures = tuple((channel, bool(on)) for on, channel in np.argwhere(closed).tolist())
    return schema.model_copy(update={"closures": closures})
