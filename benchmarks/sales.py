"""Sales forecasts on real data, beside seasonal naive and a LightGBM in each silo. Prints Markdown.

Training ends some horizons before the last date. Each of those horizons is then forecast from all that came
before it. FEDKG_DATA names the folder that holds the files of CONTRIBUTING.md.
Both references need daily sales.
"""

import argparse
import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import sales_references as references

from fedkg import simulate
from fedkg.tasks.sales.common.calendar import TIME_GRIDS
from fedkg.tasks.sales.data.tables import read
from fedkg.tasks.sales.personal import metrics

REFERENCES = {"seasonal-naive": references.seasonal_naive, "lightgbm": references.lightgbm}
METRICS = ("WAPE", "MAPE", "RMSSE", "R²", "WAPE, top 5%", "coverage")

_METHODS = ("private", "alone", "pooled", "fedavg", "published")


@dataclass(frozen=True)
class Case:
    file: str
    silo: str
    shared: tuple = ()
    local: tuple = ()
    """Each silo lacks one of these, in turn. Like the shared columns, they are known ahead."""
    horizon: int = 28
    origins: int = 1
    newcomer_periods: int = 0
    """If set, every third silo keeps only so many periods before the test. Only those are scored."""
    totals: bool = False
    weights: str | None = None
    daily: bool = True


M5 = Case("m5.csv.gz", "store", local=("snap", "event", "event_type"), weights="m5_weights.csv")
ROSSMANN = Case(
    "rossmann.csv.gz",
    "state",
    ("open", "promo"),
    ("state_holiday", "school_holiday", "store_type"),
    origins=6,
)
WALMART = Case("walmart.csv.gz", "chain", ("holiday", "dept", "store_type"), horizon=39, daily=False)
WALMART_NUMBERS = (*(f"markdown{n}" for n in range(1, 6)), "temperature", "fuel_price", "cpi", "unemployment")
CASES = {
    "m5": M5,
    "m5-totals": replace(M5, horizon=1, origins=168, totals=True, weights=None),
    "m5-items": Case("m5_items_monthly.csv.gz", "store", ("price", "dept"), horizon=12, daily=False),
    "rossmann": ROSSMANN,
    "rossmann-fev": replace(
        ROSSMANN, shared=ROSSMANN.shared + ROSSMANN.local, local=(), horizon=48, origins=10
    ),
    "newcomers": replace(ROSSMANN, newcomer_periods=120),
    "walmart": replace(WALMART, shared=WALMART.shared + WALMART_NUMBERS),
    "walmart-newcomers": replace(WALMART, newcomer_periods=26),
}


def load(case, folder):
    """Each silo's frame, the names of the silos to score, and the first date of each test horizon."""
    rows = pd.read_csv(folder / case.file, parse_dates=["date"], dtype={"state_holiday": str})
    if case.totals:
        sums = {"sales": "sum"} | dict.fromkeys(case.local, "first")
        rows = rows.groupby([case.silo, "date"], as_index=False).agg(sums)
        rows["series_id"] = rows[case.silo]
    dates = pd.DatetimeIndex(rows.date.unique()).sort_values()
    start = len(dates) - case.origins * case.horizon
    origins = list(dates[start :: case.horizon])
    silos, scored = {}, []
    for i, (name, own) in enumerate(
        rows.groupby(rows[case.silo].astype(str).str.lower().str.replace("[_,]", "-", regex=True))
    ):
        local = [column for j, column in enumerate(case.local) if j != i % len(case.local)]
        if case.newcomer_periods and i % 3 == 0:
            own = own[own.date >= dates[start - case.newcomer_periods]]
        if not case.newcomer_periods or i % 3 == 0:
            scored.append(name)
        own = own[["series_id", "date", "sales", *case.shared, *local]]
        silos[name] = own.sort_values(["series_id", "date"], ignore_index=True)
    return silos, scored, origins


def federated(method, case, silos, origins, **options):
    """Train, and return a function like those in REFERENCES."""
    training = {name: rows[rows.date < origins[0]] for name, rows in silos.items()}
    settings = {"horizon": case.horizon, "known_ahead": [*case.shared, *case.local]}
    models = simulate("sales", training, method=method, settings=settings, **options).models

    def forecast(name):
        table, parts = read(silos[name]), []
        grid = TIME_GRIDS[table.frequency]
        periods = grid.period(table.day)
        for origin in grid.period(np.array(origins, "datetime64[D]")):
            future = table.select((periods >= origin) & (periods < origin + case.horizon))
            future = replace(future, sales=np.full(len(future), np.nan))
            parts.append(
                pd.DataFrame(models[name].forecast_tables(table.select(periods < origin), future).columns())
            )
        return pd.concat(parts).astype({"date": silos[name].date.dtype})

    return forecast


def scored_rows(rows, origin):
    """As in fev-bench: the series with a row on the last date, whose sales changed before the test."""
    before = rows[(rows.date < origin) & (rows.sales.ne(0).groupby(rows.series_id).cummax())]
    changed = before.groupby("series_id").sales.nunique() > 1
    lasting = rows.series_id[rows.date == rows.date.max()]
    return rows[rows.series_id.isin(changed.index[changed]) & rows.series_id.isin(lasting)]


def score(rows, forecasts, weights):
    """RMSSE and R² are means over series; `weights` makes the first the M5 competition's WRMSSE."""
    joined = rows.merge(forecasts, how="left", on=["series_id", "date"])
    tested = joined.date >= forecasts.date.min()
    by_series, peaks = {}, []
    for name, own in joined.groupby("series_id"):
        history, own = own.sales[~tested[own.index]].to_numpy(float), own[tested[own.index]]
        pair = own.sales.to_numpy(float), own.forecast.to_numpy(float)
        by_series[name] = metrics.rmsse(*pair, history), metrics.r_squared(*pair)
        peaks.append(own[metrics.peaks(pair[0])])
    test, top = joined[tested], pd.concat(peaks)
    if test.forecast.isna().any():
        raise SystemExit("a forecast is missing")
    rmsse, r_squared = np.array(list(by_series.values())).T
    return (
        metrics.wape(test.sales, test.forecast),
        metrics.mape(test.sales, test.forecast),
        np.average(rmsse, weights=None if weights is None else weights[list(by_series)]),
        r_squared.mean(),
        metrics.wape(top.sales, top.forecast),
        metrics.coverage(test.sales, test.lower, test.upper) if "lower" in test else np.nan,
    )


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for name, *figures in rows:
        print(f"| {name} | {' | '.join('–' if np.isnan(each) else f'{each:.4f}' for each in figures)} |")


def run(name, methods, folder, **options):
    case = CASES[name]
    silos, scored, origins = load(case, folder)
    weights = pd.read_csv(folder / case.weights, index_col="series_id").weight if case.weights else None
    overall, by_silo = [], {}
    rows = scored_rows(pd.concat((silos[silo] for silo in scored), ignore_index=True), origins[0])
    for method in (method for method in methods if case.daily or method not in REFERENCES):
        start = time.process_time()
        if method in REFERENCES:
            forecasts = {silo: REFERENCES[method](silos[silo], origins, case.horizon) for silo in scored}
        else:
            forecasts = dict(
                zip(scored, map(federated(method, case, silos, origins, **options), scored), strict=True)
            )
        print(f"{name}, {method}: {time.process_time() - start:.0f} CPU seconds", file=sys.stderr)
        overall.append((method, *score(rows, pd.concat(forecasts.values()), weights)))
        tests = {silo: rows.merge(forecasts[silo], on=["series_id", "date"]) for silo in scored}
        by_silo[method] = [metrics.wape(test.sales, test.forecast) for test in tests.values()]
    print_table([name, *METRICS], overall)
    print_table(["WAPE by silo", *by_silo], zip(scored, *by_silo.values(), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument(
        "--methods", nargs="+", choices=[*REFERENCES, *_METHODS], default=[*REFERENCES, *_METHODS]
    )
    parser.add_argument("--epsilon", type=float, default=4.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not os.environ.get("FEDKG_DATA"):
        print("skipped: set FEDKG_DATA to the folder of real data", file=sys.stderr)
        return
    run(
        args.case, args.methods, Path(os.environ["FEDKG_DATA"], "sales"), epsilon=args.epsilon, seed=args.seed
    )


if __name__ == "__main__":
    main()
