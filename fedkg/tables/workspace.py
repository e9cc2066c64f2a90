"""The DuckDB database that holds one table's cells while they are read."""

from collections.abc import Callable
from typing import TypeVar

import duckdb

Result = TypeVar("Result")

_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_CELLS_MB, _THREAD_MB = 1200, 100


def connect(scratch: str) -> duckdb.DuckDBPyConnection:
    """Cells beyond the first gigabyte or so move to the scratch folder."""
    database = duckdb.connect(config={**_OFFLINE, "temp_directory": scratch})
    [(threads,)] = database.execute("select current_setting('threads')").fetchall()
    database.execute(f"set memory_limit = '{_CELLS_MB + threads * _THREAD_MB}MB'")
    # In a notebook or a spawned process, DuckDB would draw it on standard output.
    database.execute("set enable_progress_bar = false")
    return database


def with_room(database: duckdb.DuckDBPyConnection, work: Callable[[], Result]) -> Result:
    """Very long or wide rows outgrow the memory limit, and no unit's rows may stop a job."""
    try:
        return work()
    except duckdb.OutOfMemoryException:
        database.execute("reset memory_limit")
        return work()
