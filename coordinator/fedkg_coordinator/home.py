"""The coordinator's state folder: settings, certificate authority and store."""

from functools import cached_property
from pathlib import Path

from fedkg.errors import StateError
from fedkg.storage import journal
from fedkg.storage.database import Database, Format
from fedkg.storage.files import replacing, write_private
from fedkg_coordinator.authorities import FILE, Authorities, migrate
from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_crypto.certificates import Authority

SETTINGS, STORE, LOCK = "coordinator.toml", "store.sqlite", "coordinator.lock"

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
            "ALTER TABLE schedules ADD COLUMN ends REAL",
        ],
        [
            "CREATE TABLE check_ins (name TEXT PRIMARY KEY, issuer TEXT, approved_address TEXT) STRICT",
            "CREATE TABLE announcement (address TEXT NOT NULL) STRICT",
            "CREATE TABLE hand_over (time REAL NOT NULL) STRICT",
            "ALTER TABLE invitations ADD COLUMN issuer TEXT",
            "ALTER TABLE invitations ADD COLUMN expires REAL",
            # Their expiry was not recorded, and none lasts longer than this.
            "UPDATE invitations SET expires = strftime('%s', 'now') + 7 * 86400",
        ],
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
        self._authorities: tuple[bytes, Authorities] | None = None

    @classmethod
    def create(cls, folder: Path, settings: CoordinatorSettings) -> "Home":
        check_unused(folder)
        with replacing(folder) as draft:
            write_private(draft / SETTINGS, settings.to_toml())
            Authorities.of(Authority.generate()).write(draft)
            STORE_FORMAT.create(draft / STORE)
        return cls(folder)

    @property
    def authorities(self) -> Authorities:
        """Follows the file, which `coordinator rotate` changes while the coordinator runs."""
        if self._authorities is None:
            migrate(self.folder)
        try:
            text = (self.folder / FILE).read_bytes()
        except OSError as error:
            raise StateError(f"cannot read {error.filename}: {error.strerror}") from None
        if self._authorities is None or self._authorities[0] != text:
            self._authorities = text, Authorities.parse(text, self.folder / FILE)
        return self._authorities[1]

    @property
    def authority(self) -> Authority:
        return self.authorities.issuing

    @property
    def announced_address(self) -> str | None:
        address: str | None = self.database.value("SELECT address FROM announcement")
        return address

    @property
    def handed_over_at(self) -> float | None:
        """When this folder's work passed to another machine. It then runs no more."""
        moment: float | None = self.database.value("SELECT time FROM hand_over")
        return moment

    @cached_property
    def database(self) -> Database:
        return Database(self.folder / STORE, STORE_FORMAT)

    @cached_property
    def journal(self) -> journal.Journal:
        return journal.Journal(self.database)
