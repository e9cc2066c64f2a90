"""Four synthetic shops, with a row for each of a customer's purchases."""

from pathlib import Path
from typing import Any

import numpy as np

from fedkg.tables.folder import write_folder

CUSTOMERS = {"grocer": 2400, "pharmacy": 1600, "bakery": 1200, "bookshop": 500}
DISTRICTS = {"centre": 12.5, "harbour": 19.0, "university": 16.0, "suburb": 10.5}
"""Each district's busiest hour."""

_DISTRICT = {"name": "district", "values": list(DISTRICTS)}
_BASKET = {"name": "basket", "low": 0, "high": 120}
QUERIES = [
    {
        "name": "visitors by district and hour",
        "measure": "users",
        "by": [_DISTRICT, {"name": "time", "part": "hour"}],
        "max_groups": 5,
    },
    {
        "name": "purchases by weekday",
        "measure": "rows",
        "by": [{"name": "time", "part": "weekday"}],
        "max_groups": 4,
        "max_rows": 2,
    },
    {"name": "takings", "measure": "sum", "of": _BASKET, "by": [_DISTRICT], "max_groups": 1, "max_rows": 3},
    {
        "name": "mean basket by month",
        "measure": "mean",
        "of": _BASKET,
        "by": [{"name": "time", "part": "month"}],
        "max_groups": 5,
        "max_rows": 1,
    },
    {"name": "basket sizes", "measure": "histogram", "of": _BASKET | {"bins": 12}, "max_rows": 4},
    {
        "name": "basket quantiles by district",
        "measure": "quantiles",
        "of": _BASKET | {"bins": 24},
        "quantiles": [0.25, 0.5, 0.9],
        "by": [_DISTRICT],
        "max_groups": 1,
        "max_rows": 4,
    },
]


def _purchases(rng: np.random.Generator, shop: str, customers: int) -> dict[str, Any]:
    customer = np.repeat(np.arange(customers), rng.geometric(0.3, customers))
    count, shares = len(customer), rng.dirichlet([4] * len(DISTRICTS))
    home = rng.choice(len(DISTRICTS), customers, p=shares)[customer]
    district = np.where(rng.random(count) < 0.8, home, rng.integers(len(DISTRICTS), size=count))
    days = np.arange("2025-01-01", "2026-01-01", dtype="datetime64[D]")
    busy = 1 + 0.6 * ~np.is_busday(days)
    day = rng.choice(days, count, p=busy / busy.sum())
    hour = rng.normal(np.array([*DISTRICTS.values()])[district], 2.4).clip(6, 23.9)
    season = 0.15 * np.cos(2 * np.pi * ((day - days[0]).astype(int) + 15) / 365)
    log_basket = (
        rng.normal(3.1, 0.4, customers)[customer] + 0.1 * district + season + rng.normal(0, 0.4, count)
    )
    return {
        "unit_id": [f"{shop}-{number}" for number in customer],
        "time": np.datetime_as_string(day + (3600 * hour).astype("timedelta64[s]")),
        "district": np.array(list(DISTRICTS))[district],
        "basket": np.exp(log_basket).round(2),
    }


def write_demo_data(folder: Path) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    write_folder(folder, ((shop, _purchases(rng, shop, count)) for shop, count in CUSTOMERS.items()), {})
    return {"queries": QUERIES}
