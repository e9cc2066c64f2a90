"""Four synthetic retailers with the same weekly pattern, promotions and holidays, but different columns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedkg.tables.folder import write_folder

LAST_DAY = np.datetime64("2025-06-29")
HOLIDAYS = ("01-01", "05-01", "08-15", "11-01", "12-25", "12-26")
WEEKDAY_EFFECTS = np.array([-0.12, -0.16, -0.1, 0.0, 0.18, 0.35, -0.15])
"""Log demand from Monday to Sunday."""


@dataclass(frozen=True)
class _Retailer:
    series: int
    days: int
    daily_sales: float
    own_columns: tuple[str, ...]


RETAILERS = {
    "grocer": _Retailer(80, 546, 220, ("price", "customers")),
    "pharmacy": _Retailer(60, 546, 60, ("store_type",)),
    "garden-centre": _Retailer(40, 546, 90, ("temperature", "store_type")),
    "new-bakery": _Retailer(30, 42, 120, ("price",)),
}


def _simulate_sales(rng: np.random.Generator, name: str, retailer: _Retailer) -> dict[str, Any]:
    shape = (retailer.series, retailer.days)
    dates = LAST_DAY - np.arange(retailer.days)[::-1]
    day = dates.astype(int)
    week, weekday = np.divmod(day + 3, 7)
    season = -np.cos(2 * np.pi * (day - 15) / 365.25)

    def per_series(mean: float, deviation: float) -> Any:
        return rng.normal(mean, deviation, (retailer.series, 1))

    def per_week(probability: float) -> Any:
        return (rng.random((retailer.series, week[-1] - week[0] + 1)) < probability)[:, week - week[0]]

    promo, discount = per_week(0.2), 0.15 * per_week(0.15)
    holiday = np.array([str(date)[5:] in HOLIDAYS for date in dates])
    temperature_anomaly = np.convolve(rng.normal(0, 1.5, retailer.days), np.ones(5), "same")
    in_mall = per_series(0, 1) > 0.3
    own_effects = {
        "price": 1.8 * discount,
        "temperature": 0.03 * temperature_anomaly + 0.3 * season,
        "store_type": 0.25 * in_mall * (weekday >= 5),
    }
    log_demand = (
        per_series(np.log(retailer.daily_sales), 0.6)
        + per_series(1, 0.25) * (WEEKDAY_EFFECTS + rng.normal(0, 0.04, 7))[weekday]
        + per_series(0.35, 0.06) * promo
        + per_series(0.05, 0.05) * season
        + 0.3 * np.roll(holiday, -1)
        - 0.9 * holiday
        + rng.normal(0, 0.006, shape).cumsum(axis=1)
        + sum(own_effects.get(column, 0) for column in retailer.own_columns)
    )
    sales = rng.poisson(np.exp(log_demand + rng.normal(0, 0.06, shape)))
    own = {
        "price": np.round(np.exp(per_series(1.2, 0.3)) * (1 - discount), 2),
        "customers": rng.binomial(sales, 0.6),
        "temperature": np.round(12 + 9 * season + temperature_anomaly, 1),
        "store_type": np.where(in_mall, "mall", "street"),
    }
    columns = {
        "series_id": np.array([[f"{name}-{index:02}"] for index in range(retailer.series)]),
        "date": dates.astype(str),
        "sales": sales,
        "promo": promo.astype(int),
        "holiday": holiday.astype(int),
    } | {column: own[column] for column in retailer.own_columns}
    return {column: np.broadcast_to(values, shape).ravel() for column, values in columns.items()}


def write_demo_data(folder: Path) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    write_folder(folder, ((name, _simulate_sales(rng, name, each)) for name, each in RETAILERS.items()), {})
    return {"horizon": 14, "known_ahead": ["promo", "holiday", "price", "store_type"]}
