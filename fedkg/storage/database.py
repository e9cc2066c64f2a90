"""SQLite for state that must survive a crash: WAL mode, a flush at every commit, and a format version."""

import os
import sqlite3
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fedkg.errors import StateError
from fedkg.storage.files import replacing


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    application_id: int
    schema: str
    """The tables at version 1."""
    migrations: Sequence[Sequence[str]] = ()
    """The statements that lead to version 2, then those that lead to version 3, and so on."""

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def create(self, path: Path) -> None:
        with replacing(path) as draft, closing(sqlite3.connect(draft)) as connection:
            connection.executescript(
                f"PRAGMA application_id = {self.application_id}; PRAGMA user_version = 1;"
                f"{self.schema} PRAGMA journal_mode = WAL;"
            )


class Database:
    """Opens only what exists, so that a lost file is never replaced by an empty one. Threads may share it."""

    def __init__(self, path: Path, form: Format) -> None:
        self.description = f"the {form.name} {path}"
        self._folder = path.parent
        if not path.is_file():
            raise StateError(f"{self.description} is missing")
        self.lock = threading.RLock()
        with self._guarded():
            self._connection = sqlite3.connect(
                f"{path.resolve().as_uri()}?mode=rw",
                30,
                uri=True,
                isolation_level=None,
                check_same_thread=False,
            )
        self._connection.row_factory = sqlite3.Row
        self.run("PRAGMA synchronous = FULL")
        # On macOS a plain fsync leaves the data in the drive's cache.
        self.run("PRAGMA fullfsync = ON")
        if self.value("PRAGMA application_id") != form.application_id:
            raise StateError(f"{self.description} is damaged, or is another kind of file")
        if self.value("PRAGMA user_version") != form.version:
            self._migrate(form)

    def _migrate(self, form: Format) -> None:
        with self.transaction():
            # Read again under the write lock, since another process may have migrated it.
            version = self.value("PRAGMA user_version")
            if not 1 <= version <= form.version:
                raise StateError(
                    f"{self.description} has format {version}, and this fedkg reads {form.version}"
                )
            for statements in form.migrations[version - 1 :]:
                for statement in statements:
                    self.run(statement)
            self.run(f"PRAGMA user_version = {form.version}")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self.lock:
            try:
                yield
            # SQLite's complaint about a damaged schema quotes it, and so may not be UTF-8.
            except (sqlite3.Error, UnicodeDecodeError) as error:
                raise StateError(f"cannot use {self.description}: {error}") from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Takes the write lock at once. Inside another transaction, joins it."""
        with self._guarded():
            if self._connection.in_transaction:
                yield
                return
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield

    def run(self, sql: str, *parameters: Any) -> list[sqlite3.Row]:
        with self._guarded():
            return self._connection.execute(sql, parameters).fetchall()

    def value(self, sql: str, *parameters: Any) -> Any:
        rows = self.run(sql, *parameters)
        return rows[0][0] if rows else None

    def read_blob(self, table: str, column: str, row: int, offset: int, length: int) -> bytes:
        """Reads a part without loading the whole."""
        with self._guarded(), self._connection.blobopen(table, column, row, readonly=True) as blob:
            blob.seek(offset)
            return blob.read(length)

    def check(self) -> None:
        if (finding := self.value("PRAGMA quick_check(1)")) != "ok":
            raise StateError(f"{self.description} is damaged: {finding}")

    @contextmanager
    def snapshot(self) -> Iterator[IO[bytes]]:
        """A consistent copy, even while another process writes. It has no name, so a kill leaves nothing."""
        descriptor, name = tempfile.mkstemp(prefix=".snapshot-", dir=self._folder)
        with os.fdopen(descriptor, "rb") as file:
            with self._guarded(), closing(sqlite3.connect(name)) as copy:
                # SQLite writes to a deleted file only if it needs no journal beside it.
                copy.execute("PRAGMA journal_mode = OFF")
                Path(name).unlink()
                self._connection.backup(copy)
            yield file

    def close(self) -> None:
        with self._guarded():
            self._connection.close()
