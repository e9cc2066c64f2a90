"""Countries' public holidays, from the `holidays` package."""

from functools import lru_cache

import holidays
import numpy as np

from fedkg.tasks.sales.common.calendar import Array, Calendar


@lru_cache(maxsize=256)
def _holidays(country: str, year: int) -> dict[int, str]:
    """Names by days since 1970. The language is fixed, since a model stores the names."""
    code, _, region = country.upper().partition("-")
    found = holidays.country_holidays(code, subdiv=region or None, years=year, language="en_US")
    return {int(np.datetime64(date, "D").astype(int)): name for date, name in found.items()}


def holiday_names(country: str, calendar: Calendar) -> Array:
    """The first holiday in each period, or "". [periods]"""
    names, years = np.full(len(calendar.periods), "", object), calendar.years.astype(int) + 1970
    found: dict[int, str] = {}
    for year in range(max(years[0], 1), min(years[-1] + 1, 9998) + 1):
        found |= _holidays(country, year)
    days = np.array(sorted(found, reverse=True), np.int64)
    for day, index in zip(days.tolist(), calendar.grid.period(days) - calendar.start, strict=True):
        if 0 <= index < len(names):
            names[index] = found[day]
    return names
