"""A query's bound and expected error, in words."""

import math

from fedkg.tasks.statistics.common import layout
from fedkg.tasks.statistics.common.intervals import Z
from fedkg.tasks.statistics.config import Query, StatisticsSettings, number_text

_EXAMPLE_ROWS = 1_000


def figure_text(number: float) -> str:
    if math.isnan(number):
        return "-"
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def bound_text(query: Query) -> str:
    groups, rows = _count(query.full_groups, "group"), _count(query.max_rows or 1, "row")
    if query.measure == "users":
        if query.full_groups == query.groups:
            return "Every user counts in full."
        text = f"A user counts in full in up to {groups}."
    else:
        text = f"A user counts in full with up to {rows}" + (
            f" in {'each of ' * (query.full_groups > 1)}{groups}." if query.by else "."
        )
    measured = "rows per group" if query.is_ratio else "totals"
    text += (
        f" Beyond that, the user's {measured} are scaled down to an L2 norm of {figure_text(query.bound)}."
    )
    if query.of:
        low, high = map(number_text, (query.of.low, query.of.high))
        text += f" Values of {query.of.name} outside {low} to {high} count as the nearer end."
    if query.measure == "quantiles":
        text += f" Rows count as spread evenly within each of {_count(query.width, 'bin')}."
    return text


def expected_errors(settings: StatisticsSettings, deviation: float) -> list[str]:
    """The half-width of each query's 95% intervals. `deviation` is that of the released vector's mean."""
    lines = []
    for slot in layout.lay_out(settings):
        query, error = slot.bounding.query, Z * deviation / slot.gain
        example = f"in a group of {_EXAMPLE_ROWS:,} counted rows, and a tenth of that with ten times as many"
        if query.measure == "mean":
            text = (
                f"up to ±{figure_text(error * (query.edges[-1] - query.edges[0]) / _EXAMPLE_ROWS)} {example}"
            )
        elif query.measure == "quantiles":
            # A bin's noise counts by 1 - level below the quantile, and by level above it.
            factor = max(max(level, 1 - level) for level in query.quantiles) * math.sqrt(query.width)
            points = 100 * error * factor / _EXAMPLE_ROWS
            text = f"up to ±{figure_text(points)} percentiles {example}"
        else:
            cells = query.groups * query.width
            unit = {"users": " users", "sum": ""}.get(query.measure, " rows")
            text = f"±{figure_text(error)}{unit}" + f" in each of {cells:,} cells" * (cells > 1)
        lines.append(f"{query.name}: {text}. {bound_text(query)}")
    return lines
