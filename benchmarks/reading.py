"""Time and memory to read synthetic tables, beside DuckDB's read (and sum) of the same file into a table."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import duckdb
from processes import gigabytes
from timing import print_table

from fedkg.tables.options import ReadOptions
from fedkg.tasks.poi.data.reading import read_catalog, read_check_ins
from fedkg.tasks.sales.data.reading import read_sales

# However many places there are, they fill the same square of 0.2 degrees.
POSITION = """
    round(40.6 + hash(place, 1) % 200000 / 1e6, 6) as latitude,
    round(-74.1 + hash(place, 2) % 200000 / 1e6, 6) as longitude, 'Category ' || (place % 300) as category
"""
POI_ID = "left(md5(place::varchar), 24) as poi_id"


def connect():
    return duckdb.connect().execute("set enable_progress_bar = false")


def write(query, file):
    with connect() as database:
        database.sql(query).write_csv(str(file))


def write_check_ins(file, rows, users=None, places=None):
    """Over three years, in order of time. By default a user has 50 rows, at 25 random places of their own."""
    users, places = users or max(rows // 50, 1), places or max(rows // 50, 1)
    moment = f"timestamp '2020-01-01' + to_seconds(i * 100_000_000 // {rows})"
    write(
        f"""select 'user-' || person as user_id, {POI_ID},
        strftime({moment}, '%Y-%m-%dT%H:%M:%SZ') as "timestamp", {POSITION}
        from (select i, hash(i) % {users} as person,
        hash(hash(i + {rows}) % 25 + 25 * person) % {places} as place from range({rows}) as rows(i))""",
        file,
    )


def write_catalog(file, places):
    """The places of `write_check_ins`."""
    write(f"select {POI_ID}, {POSITION} from (select i::ubigint as place from range({places}) as t(i))", file)


def write_sales(file, rows):
    """Series of 1,000 days, in order of date, with two numeric columns and one of labels."""
    series = max(rows // 1000, 1)
    write(
        f"""select 'item-' || (i % {series}) as series_id, date '2020-01-01' + (i // {series})::int as date,
        hash(i) % 100 as sales, round(1 + hash(i % {series}) % 2000 / 100, 2) as price,
        hash(i, 1) % 2 as promotion, 'store-' || (i % {series} % 20) as store
        from range({rows}) as rows(i)""",
        file,
    )


def write_orders(file, rows):
    """Three years of one till, in order of time. A product has about two lines a day."""
    products = max(rows // 2000, 1)
    write(
        f"""select 1000000 + i // 3 as order_id,
        timestamp '2020-01-01' + to_seconds(i // 3 * 3 * 94_000_000 // {rows}) as "timestamp",
        'item-' || (hash(i) % {products}) as sku, 1 + hash(i, 1) % 5 as quantity,
        round(1 + (hash(hash(i) % {products}) % 2000 + hash(i, 2) % 3) / 100, 2) as price
        from range({rows}) as rows(i)""",
        file,
    )


def summed(file):
    """What `--orders` does. Both readers leave the days with no sale implicit."""
    return connect().execute(
        f"""create table t as select sku, "timestamp"::date as date, sum(quantity) as sales,
        sum(price * quantity) / sum(quantity) as price from '{file}' group by all order by sku, date"""
    )


TABLES = {
    "orders": (write_orders, read_sales),
    "check-ins": (write_check_ins, read_check_ins),
    "sales": (write_sales, read_sales),
    "catalogue": (write_catalog, read_catalog),
}


def bare(file):
    return connect().execute(f"create table t as from '{file}'")


def measure(read, file):
    """CPU and wall seconds, then gigabytes at the peak and with the result held; and the settled options."""
    cpu, wall = time.process_time(), time.perf_counter()
    table = read(file)
    figures = time.process_time() - cpu, time.perf_counter() - wall, gigabytes("VmHWM"), gigabytes("VmRSS")
    return figures, getattr(table, "options", None)


def in_new_process(*call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(*call).result()


def one_round(read, file, orders):
    figures = {"DuckDB alone": in_new_process(measure, summed if orders else bare, file)[0]}
    if read is read_catalog:
        return figures | {"fedkg": in_new_process(measure, partial(read, options=ReadOptions()), file)[0]}
    options = ReadOptions(orders=orders or None)
    for name, strict in (("fedkg", True), ("fedkg, at a job", False)):
        figures[name], options = in_new_process(measure, partial(read, options=options, strict=strict), file)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=TABLES, default="check-ins")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    write_table, read = TABLES[arguments.table]
    with tempfile.TemporaryDirectory() as folder:
        write_table(file := Path(folder, "table.csv"), arguments.rows)
        rounds = [one_round(read, file, arguments.table == "orders") for _ in range(arguments.repeats)]
    medians = {
        name: [statistics.median(runs) for runs in zip(*(each[name] for each in rounds), strict=True)]
        for name in rounds[0]
    }
    floor = medians["DuckDB alone"]
    print_table(
        [f"{arguments.table}, {arguments.rows:,} rows", "CPU s", "wall s", "peak GB", "GB afterwards"],
        [
            [name, f"{cpu:.2f} ({cpu / floor[0]:.2f}x)", f"{wall:.2f} ({wall / floor[1]:.2f}x)", *memory]
            for name, (cpu, wall, *memory) in medians.items()
        ],
    )


if __name__ == "__main__":
    main()
