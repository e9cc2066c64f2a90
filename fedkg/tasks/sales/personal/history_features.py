"""Plain summaries of a series' past for the trees, periods without sales included."""

import numpy as np

from fedkg.tasks.sales.common.asof_features import AsOfFeatures
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.panel import masked_median

_LOW = 0.2  # Of typical sales: a period in which the product was mostly out of stock.
# Tuned. An intermittent series sells in several short runs a year. One long gap is a stock-out.
_MIN_RUNS, _MAX_MEAN_RUN, _MAX_OCCURRENCE = 3, 2.5, 0.7


def history_features(asof: AsOfFeatures) -> dict[str, Array]:
    """Sales are in units of the scale. [series, origins, leads or 1], some with channels."""
    grid, sales, origins = asof.schema.grid, asof.series.sales, asof.origins
    observed, scale = np.isfinite(sales), np.maximum(asof.scale[..., None], 1e-30)

    def totals(values: Array, counts: list[int]) -> Array:
        sums = np.pad(np.cumsum(values, axis=1), ((0, 0), (1, 0)))
        return np.asarray(sums[:, origins] - sums[:, (origins - counts).clip(0)])

    def at(periods: Array) -> Array:
        known = (periods >= 0) & (periods < origins)
        return np.where(known, (sales[:, periods * known] / scale).clip(0, 1e3), np.nan).astype(np.float32)

    spans = [grid.week, 2 * grid.week, 3 * grid.week, grid.month, grid.year, 2 * grid.year]
    periods = totals(observed, spans)
    means = totals(np.where(asof.sold, sales, 0), spans) / np.where(periods > 0, periods, np.nan) / scale
    sold = totals(asof.sold, spans[3:])
    runs = totals(asof.sold & ~np.pad(asof.sold, ((0, 0), (1, 0)))[:, :-1], [grid.year])
    earlier_years = asof.series.calendar.matching_periods[asof.targets]
    return {
        "recent_means": means.clip(max=1e3)[:, :, None],
        "share_sold": (sold / periods[..., 3:].clip(1))[:, :, None],
        "runs": runs,
        "mean_run": sold[..., 1:2] / runs.clip(1),
        "age": np.minimum(asof.periods_sold, grid.year)[..., None],
        "size": scale,
        "earlier_years": np.stack([at(earlier_years[..., year]) for year in range(2)], axis=-1),
        **_spread(at(origins - 1 - np.arange(2 * grid.month))),
    }


def _spread(recent: Array) -> dict[str, Array]:
    """Of the recent sales, latest first."""
    known, half = np.isfinite(recent), recent.shape[-1] // 2
    values, count = np.where(known, recent, 0), known.sum(axis=-1, keepdims=True).clip(1)
    median, sold = masked_median(values, known), values > 0
    return {
        "short_median": masked_median(values[..., :half], known[..., :half]),
        "median": median,
        "median_if_sold": masked_median(values, sold),
        "mean_deviation": (np.abs(values - median) * known).sum(axis=-1, keepdims=True) / count,
        "highest": values.max(axis=-1, keepdims=True),
        "lowest": np.where(known, values, median).min(axis=-1, keepdims=True),
        "share_low": (known & (values < _LOW)).sum(axis=-1, keepdims=True) / count,
        "since_last_sale": (np.cumsum(sold, axis=-1) == 0).sum(axis=-1, keepdims=True),
    }


def is_intermittent(asof: AsOfFeatures, features: dict[str, Array]) -> Array:
    """[series, origins]"""
    runs, mean_run = features["runs"][..., 0], features["mean_run"][..., 0]
    # A short history has had no time for several runs.
    several = runs >= np.minimum(_MIN_RUNS, np.minimum(asof.origins[:, 0], asof.schema.grid.year) // 4)
    return np.asarray(
        several & (mean_run < _MAX_MEAN_RUN) & (asof.probability.max(axis=-1) < _MAX_OCCURRENCE)
    )
