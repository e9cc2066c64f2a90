"""CPU seconds to read synthetic check-ins, beside DuckDB's bare read of the same file."""

import argparse
import tempfile
import time
from pathlib import Path

import duckdb

from fedkg.tasks.poi import data

CHECK_INS = """
select 'user-' || (hash(i) % ($rows // 50)) as user_id, left(md5(place::varchar), 24) as poi_id,
    strftime(timestamp '2020-01-01' + to_seconds(i * 10), '%Y-%m-%dT%H:%M:%SZ') as "timestamp",
    round(40 + place / 1e6, 6) as latitude, round(-74 + hash(place) % 1000000 / 1e6, 6) as longitude,
    'Category ' || (place % 300) as category
from (select i, hash(i + 7) % ($rows // 50) as place from range($rows) as rows(i))
"""


def report(name, work):
    start = time.process_time()
    result = work()
    print(f"{name}: {time.process_time() - start:.1f} s", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "check-ins.csv")
        duckdb.execute(f"copy ({CHECK_INS.replace('$rows', str(rows))}) to '{file}'")
        with duckdb.connect() as database:
            report("DuckDB, into a table", lambda: database.execute(f"create table t as from '{file}'"))
        report("DuckDB, into NumPy arrays", lambda: duckdb.execute(f"from '{file}'").fetchnumpy())
        options = report("fedkg", lambda: data.read(file)).options
        report("fedkg, at a job", lambda: data.read(file, options, strict=False))


if __name__ == "__main__":
    main()
