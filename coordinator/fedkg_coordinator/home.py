"""The coordinator's state folder: settings, certificate authority and store."""

from functools import cached_property
from pathlib import Path

from fedkg.errors import StateError
from fedkg.storage import journal
from fedkg.storage.database import Database, Format
from fedkg.storage.files import replacing, write_private
from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_crypto.certificates import Authority, Certificate, TlsKey

SETTINGS, AUTHORITY_KEY, AUTHORITY, STORE = "coordinator.toml", "ca.key", "ca.pem", "store.sqlite"

STORE_FORMAT = Format(
    name="coordinator's store",
    application_id=0x666B6743,
    schema=journal.SCHEMA
    + """
CREATE TABLE members (
    name TEXT PRIMARY KEY, role TEXT NOT NULL, enrolment TEXT NOT NULL, identity BLOB NOT NULL,
    standing TEXT NOT NULL, expires REAL NOT NULL
) STRICT;
CREATE TABLE invitations (
    enrolment TEXT PRIMARY KEY, name TEXT NOT NULL, role TEXT NOT NULL, attempts INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE TABLE blobs (id INTEGER PRIMARY KEY, digest BLOB UNIQUE NOT NULL, data BLOB NOT NULL) STRICT;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, hash BLOB UNIQUE NOT NULL, spec_text BLOB NOT NULL,
    task TEXT NOT NULL, dataset TEXT NOT NULL, public BLOB, start_from ANY, schedule INTEGER,
    not_before REAL NOT NULL, state TEXT NOT NULL, why TEXT NOT NULL DEFAULT '', changed REAL NOT NULL,
    next_step INTEGER NOT NULL DEFAULT 0, lost INTEGER NOT NULL DEFAULT 0, restored INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE TABLE parts (job INTEGER, name TEXT, digest BLOB NOT NULL, PRIMARY KEY (job, name)) STRICT;
CREATE TABLE steps (
    job INTEGER, number INTEGER, stage TEXT NOT NULL, round INTEGER NOT NULL, lost INTEGER NOT NULL,
    readings TEXT NOT NULL, PRIMARY KEY (job, number)
) STRICT, WITHOUT ROWID;
CREATE TABLE attendance (
    job INTEGER, silo TEXT, steps INTEGER NOT NULL DEFAULT 0, absence TEXT NOT NULL DEFAULT '',
    PRIMARY KEY (job, silo)
) STRICT, WITHOUT ROWID;
CREATE TABLE schedules (
    number INTEGER PRIMARY KEY AUTOINCREMENT, request_text TEXT NOT NULL, public BLOB NOT NULL,
    cron TEXT NOT NULL, timezone TEXT NOT NULL, next_run REAL NOT NULL
) STRICT;
""",
    migrations=[
        [
            "ALTER TABLE jobs ADD COLUMN default_colluders INTEGER NOT NULL DEFAULT 0",
            "ALTER TABLE jobs ADD COLUMN ancestors_text TEXT",
            "ALTER TABLE attendance ADD COLUMN identity BLOB",
            "UPDATE attendance SET identity = (SELECT identity FROM members WHERE name = silo)",
            "CREATE TABLE statuses (silo TEXT PRIMARY KEY, status BLOB NOT NULL) STRICT",
        ]
    ],
)


def check_unused(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise StateError(f"{folder} is not empty, and a certificate authority is never replaced")


class Home:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise StateError(f"there is no coordinator in {folder}; start with `fedkg coordinator init`")
        self.folder = folder
        self.settings = CoordinatorSettings.from_file(folder / SETTINGS)

    @classmethod
    def create(cls, folder: Path, settings: CoordinatorSettings) -> "Home":
        check_unused(folder)
        authority = Authority.generate()
        with replacing(folder) as draft:
            write_private(draft / SETTINGS, settings.to_toml())
            write_private(draft / AUTHORITY_KEY, authority.key.to_pem())
            write_private(draft / AUTHORITY, authority.certificate.pem)
            STORE_FORMAT.create(draft / STORE)
        return cls(folder)

    @cached_property
    def authority(self) -> Authority:
        key, pem = ((self.folder / name).read_text("ascii", "replace") for name in (AUTHORITY_KEY, AUTHORITY))
        authority = Authority(TlsKey.from_pem(key), Certificate(pem))
        authority.certificate.check(authority=authority.certificate, key=authority.key)
        return authority

    @cached_property
    def database(self) -> Database:
        return Database(self.folder / STORE, STORE_FORMAT)

    @cached_property
    def journal(self) -> journal.Journal:
        return journal.Journal(self.database)
