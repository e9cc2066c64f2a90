"""A query's rows from PostgreSQL or SQLite, as text.

One read-only statement gives them all, so they are one snapshot. Each value is spelt by itself: a driver
that fits values to a column's type would let one row, such as the date `infinity`, fail or change the rest.
"""

import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedkg.errors import InputError
from fedkg.tables.location import Url
from fedkg.tables.options import ReadOptions
from fedkg.tables.typed import spell

Answer = tuple[list[str], Iterator[pa.Table]]
"""The columns' names, and the rows in blocks."""

SQLITE_MAGIC = b"SQLite format 3\0"
_BLOCK_ROWS = 50_000
_LOCK_WAIT_S = 60
_FRACTIONAL_TYPES = (700, 701, 1700)  # The OIDs of real, double precision and numeric.
_CONNECTION_DEFAULTS = {
    "fallback_application_name": "fedkg",
    # A server that has gone silent must not hold up an agent for ever.
    "connect_timeout": "15",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
_SESSION = (
    "SET LOCAL DateStyle = ISO; SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex;"
    f" SET LOCAL lock_timeout = '{_LOCK_WAIT_S}s'; SET LOCAL cursor_tuple_fraction = 1"
)


def run_query(url: Url, options: ReadOptions) -> AbstractContextManager[Answer]:
    if not (query := (url.query or options.query or "").strip().rstrip("; \t\r\n")):
        raise InputError("a database needs a query, as in --query 'SELECT * FROM visits'")
    query = f"SELECT * FROM {query}" if re.fullmatch(r'[\w."]+', query) else query
    return _sqlite(url.file, query, options) if url.scheme == "sqlite" else _postgresql(url, query, options)


def _blocks(cursor: Any, text: Callable[[Any], str]) -> Iterator[pa.Table]:
    """At least one block, even for no rows."""
    while True:
        rows = cursor.fetchmany(_BLOCK_ROWS)
        columns = (
            pa.array([None if row[at] is None else text(row[at]) or None for row in rows], pa.large_string())
            for at in range(len(cursor.description))
        )
        yield pa.table({str(at): column for at, column in enumerate(columns)})
        if len(rows) < _BLOCK_ROWS:
            return


@contextmanager
def _sqlite(file: Path, query: str, options: ReadOptions) -> Iterator[Answer]:
    def text(value: Any) -> str:
        return value.hex() if isinstance(value, bytes) else spell(value, options.decimal)

    file.stat()  # SQLite's own message does not say why a file cannot be opened.
    uri = f"{file.absolute().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(uri, _LOCK_WAIT_S, uri=True)) as connection:
            connection.text_factory = lambda stored: stored.decode(errors="replace")
            # Sorting would spill rows to disk, and ATTACH and VACUUM INTO would create files.
            connection.executescript("PRAGMA query_only = ON; PRAGMA temp_store = MEMORY")
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            cursor = connection.execute(query)
            if not cursor.description:
                raise InputError("the query must be a SELECT")
            yield [column[0] for column in cursor.description], _blocks(cursor, text)
    except sqlite3.Error as error:
        raise InputError(f"the query failed: {error}") from None


@contextmanager
def _postgresql(url: Url, query: str, options: ReadOptions) -> Iterator[Answer]:
    try:
        import psycopg
        from psycopg.types.string import ByteaBinaryLoader
    except ImportError:
        raise InputError("PostgreSQL needs a driver: pip install 'psycopg[binary]'") from None

    try:
        given = psycopg.conninfo.conninfo_to_dict(f"postgresql://{url.address}")
    except psycopg.Error:
        raise InputError("not a URL like postgresql://USER@HOST:5432/DATABASE?sslmode=verify-full") from None
    parameters: dict[str, Any] = _CONNECTION_DEFAULTS | given | _password(options)
    failure = "cannot connect"
    try:
        with closing(psycopg.connect(**parameters)) as connection:
            failure, connection.read_only = "the query failed", True
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute(_SESSION)
            # The binary protocol takes only one statement, so the query cannot end the transaction.
            columns = connection.execute(f"SELECT * FROM (\n{query}\n) q LIMIT 0", binary=True).description
            if not columns:
                raise InputError("the query has no columns")
            aliases = ", ".join(f"c{at}" for at in range(len(columns)))
            cells = ", ".join(
                _as_text(f"c{at}", c.type_code, options.decimal) for at, c in enumerate(columns)
            )
            # Text stays bytes until `_blocks`, where those that are invalid spoil only their own cell.
            encoding = connection.info.encoding.replace("ascii", options.encoding or "utf-8")
            with connection.cursor("fedkg", binary=True) as cursor:
                cursor.adapters.register_loader("text", ByteaBinaryLoader)
                cursor.execute(f"SELECT {cells} FROM (\n{query}\n) q ({aliases})")
                yield [c.name for c in columns], _blocks(cursor, lambda cell: str(cell, encoding, "replace"))
    except psycopg.Error as error:
        cause = str(error).partition("\n")[0].removeprefix("connection failed: ")
        hint = "; give it with --password-file FILE or PGPASSWORD" * ("no password supplied" in cause)
        raise InputError(f"{failure}: {cause}{hint}") from None


def _as_text(column: str, type_code: int, decimal: str | None) -> str:
    """SQL for a value's text, whatever the session's time zone."""
    if type_code == 1184:  # timestamptz
        return f"({column} AT TIME ZONE 'UTC')::text || 'Z'"
    comma = decimal == "," and type_code in _FRACTIONAL_TYPES
    return f"replace({column}::text, '.', ',')" if comma else f"{column}::text"


def _password(options: ReadOptions) -> dict[str, str]:
    """Read at each connection, so that it can be rotated. Without it, libpq tries PGPASSWORD and .pgpass."""
    if not options.password_file:
        return {}
    try:
        return {"password": Path(options.password_file).read_text("utf-8-sig").rstrip("\r\n")}
    except (OSError, ValueError) as error:
        # Not by name, in case the password itself was given.
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "it is not UTF-8"
        raise InputError(f"cannot read the --password-file: {cause}") from None
