"""What a silo could do without fedkg. Each takes one silo's daily rows and forecasts from each origin."""

import numpy as np
import pandas as pd

TRAINING_ROWS = 100_000
LONGEST_LAG = 400


class Grid:
    """Each column as [series, days], with blank days before the first so that any lag can be looked up."""

    def __init__(self, rows):
        self.dates = pd.date_range(rows.date.min() - pd.Timedelta(days=LONGEST_LAG), rows.date.max())
        series, self.names = pd.factorize(rows.series_id)
        self.texts = [name for name in rows.columns[2:] if not pd.api.types.is_numeric_dtype(rows[name])]
        self.columns = {}
        for name in rows.columns[2:]:
            values = pd.factorize(rows[name])[0] + 1 if name in self.texts else rows[name]
            self.columns[name] = np.full((len(self.names), len(self.dates) + 1), np.nan)
            self.columns[name][series, self.dates.get_indexer(rows.date)] = values
        self.sales = self.columns.pop("sales")

    def requests(self, origins, horizon):
        """Every (series, origin, target day)."""
        axes = np.arange(len(self.names)), self.dates.get_indexer(origins), np.arange(horizon)
        series, origin, lead = (axis.ravel() for axis in np.meshgrid(*axes))
        return series, origin, origin + lead

    def answer(self, series, day, forecast):
        return pd.DataFrame({"series_id": self.names[series], "date": self.dates[day], "forecast": forecast})


def seasonal_naive(rows, origins, horizon):
    grid = Grid(rows)
    series, origin, day = grid.requests(origins, horizon)
    return grid.answer(series, day, np.nan_to_num(grid.sales[series, origin - 7 + (day - origin) % 7]))


def features(grid, series, origin, day):
    """The inputs, and the level of which sales are to be a multiple. Means skip the days without sales."""

    def mean(days):
        values = grid.sales[series[:, None], days]
        counts = (values > 0).sum(axis=1)
        return np.where(values > 0, values, 0).sum(axis=1) / np.where(counts > 0, counts, np.nan)

    def before(end, count, step=1):
        return end[:, None] - step * np.arange(1, count + 1)

    level, weekday, dates = mean(before(origin, 28)), origin + (day - origin) % 7, grid.dates[day]
    inputs = {f"last {n}": mean(before(origin, n)) / level for n in (1, 7, 14, 91)}
    inputs |= {f"weekday {n}": mean(before(weekday, n, 7)) / level for n in (1, 4, 12)}
    a_year_ago = mean(before(origin - 364, 28))
    inputs |= {f"year {n}": mean(before(day - 363 + n // 2, n)) / a_year_ago for n in (1, 7)}
    inputs |= {
        "lead": day - origin,
        "of week": dates.day_of_week,
        "of month": dates.day,
        "of year": dates.day_of_year,
    }
    for name, values in grid.columns.items():
        inputs |= {name: values[series, day], f"{name} -1": values[series, day - 1]}
        inputs[f"{name} +1"] = values[series, day + 1]
        if name not in grid.texts:
            inputs[f"{name} lately"] = np.nan_to_num(values[series[:, None], before(origin, 28)]).mean(axis=1)
    return pd.DataFrame(inputs | {"series": series}), level


def lightgbm(rows, origins, horizon):
    import lightgbm

    grid, rng = Grid(rows), np.random.default_rng(0)
    days = grid.dates.get_loc(origins[0]) - LONGEST_LAG - 7
    count = min(TRAINING_ROWS, len(grid.names) * days * horizon)
    series, day = np.divmod(
        rng.permutation(max(count, len(grid.names) * days))[:count] % (len(grid.names) * days), days
    )
    day += LONGEST_LAG + 7
    inputs, level = features(grid, series, day - rng.integers(horizon, size=count), day)
    target = grid.sales[series, day] / level
    known = np.isfinite(target)
    dataset = lightgbm.Dataset(inputs[known], target[known], categorical_feature=[*grid.texts, "series"])
    settings = {"objective": "huber", "alpha": 0.2, "learning_rate": 0.06, "feature_fraction": 0.7}
    leaves = int(np.clip(known.sum() // 150, 8, 63))
    model = lightgbm.train(settings | {"num_leaves": leaves, "verbose": -1, "num_threads": 1}, dataset, 400)
    series, origin, day = grid.requests(origins, horizon)
    inputs, level = features(grid, series, origin, day)
    # A series closed for the last four weeks has no level there, so it takes its mean before the test.
    typical = rows[(rows.date < origins[0]) & (rows.sales > 0)].groupby("series_id").sales.mean()
    level = np.where(np.isnan(level), typical.reindex(grid.names, fill_value=0).to_numpy()[series], level)
    return grid.answer(series, day, model.predict(inputs).clip(0) * level)
