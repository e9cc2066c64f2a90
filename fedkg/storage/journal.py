"""An append-only log in which each entry's hash covers all before it.

Whoever keeps the latest hash, the head, somewhere else can later show that nothing was changed or cut.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fedkg.errors import StateError
from fedkg.storage.database import Database
from fedkg_crypto.hashing import framed, sha256

SCHEMA = """
CREATE TABLE journal (
    number INTEGER PRIMARY KEY, event TEXT NOT NULL, body TEXT NOT NULL, hash TEXT NOT NULL
) STRICT;
"""
PAGE = 1000


@dataclass(frozen=True)
class Entry:
    number: int
    event: str
    body: str
    hash: str

    @property
    def fields(self) -> dict[str, Any]:
        return dict(json.loads(self.body))

    def followed_by(self, event: str, body: str) -> "Entry":
        digest = sha256(framed(self.hash.encode(), event.encode(), body.encode()))
        return Entry(self.number + 1, event, body, digest.hex())


BEGINNING = Entry(0, "", "", "")


class Journal:
    def __init__(self, database: Database) -> None:
        self.database = database

    def append(self, event: str, **fields: Any) -> None:
        body = json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **fields})
        with self.database.transaction():
            entry = self.head().followed_by(event, body)
            self.database.run(
                "INSERT INTO journal VALUES (?, ?, ?, ?)", entry.number, event, body, entry.hash
            )

    def head(self) -> Entry:
        last = self.database.run("SELECT * FROM journal ORDER BY number DESC LIMIT 1")
        return Entry(*last[0]) if last else BEGINNING

    def entries(self, *, after: int = 0, skip: str = "") -> Iterator[Entry]:
        """`skip` names an event to leave out."""
        query = "SELECT * FROM journal WHERE number > ? AND event != ? ORDER BY number LIMIT ?"
        while True:
            page = self.database.run(query, after, skip, PAGE)
            yield from (Entry(*row) for row in page)
            if len(page) < PAGE:
                return
            after = page[-1]["number"]


def verified(
    entries: Iterable[Entry], *, last: Entry = BEGINNING, earlier_heads: Sequence[str] = ()
) -> Iterator[Entry]:
    """Passes on the entries after `last`. Raises at a broken link, or if an earlier head is missing."""
    unseen = {head.strip().lower() for head in earlier_heads}
    for entry in entries:
        if entry != last.followed_by(entry.event, entry.body):
            raise StateError(f"the audit log is damaged at entry {last.number + 1}")
        last = entry
        unseen.discard(entry.hash)
        yield entry
    if unseen:
        raise StateError(f"the audit log does not hold the head {min(unseen)}: it was cut or replaced")
