"""A silo's state folder. It holds no copy of the silo's data."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import StateError
from fedkg.storage import journal
from fedkg.storage.database import Database, Format
from fedkg.storage.files import replacing, write_private
from fedkg.transport.credentials import Credentials
from fedkg_crypto.hashing import keyed_hash, keyed_hashes
from fedkg_crypto.identity import IdentityKey
from fedkg_silo import unit_table
from fedkg_silo.balances import Balances
from fedkg_silo.forgotten import Forgotten
from fedkg_silo.id_space import IdSpace
from fedkg_silo.ledger import Ledger
from fedkg_silo.policy import Policy
from fedkg_silo.registry import Dataset, Registry

LEDGER_FORMAT = Format(
    name="ledger",
    application_id=0x666B6753,
    schema=f"{journal.SCHEMA} CREATE TABLE secret (key BLOB NOT NULL) STRICT;",
    migrations=[
        [
            unit_table.SCHEMA,
            "CREATE TABLE witnessed (member BLOB NOT NULL, tally BLOB NOT NULL) STRICT",
            "CREATE INDEX witnessed_by_member ON witnessed (member)",
        ]
    ],
)
LEDGER, _POLICY, _IDENTITY, _CREDENTIALS = "ledger.sqlite", "policy.toml", "identity.key", "credentials.json"


def _check_of(secret: bytes) -> str:
    return keyed_hash(secret, "check").hex()


class Home:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise StateError(f"there is no silo in {folder}; start with `fedkg silo join INVITATION`")
        self.folder = folder
        self.policy_path = folder / _POLICY
        self.identity_path = folder / _IDENTITY
        self.credentials_path = folder / _CREDENTIALS
        self.token_path = folder / "serve.token"
        self.database = Database(folder / LEDGER, LEDGER_FORMAT)
        # SQLite drops a damaged or missing write-ahead log without a word, so no entry stays only there.
        self.database.run("PRAGMA wal_autocheckpoint = 1")
        # Or the log would keep the size of the balances after they are written.
        self.database.run("PRAGMA journal_size_limit = 0")
        self.journal = journal.Journal(self.database)
        self.ledger = Ledger(self.journal)
        self.balances = Balances(self.journal, self.ledger, self.unit_keys)
        self.registry = Registry(self.journal)
        self.forgotten = Forgotten(self.journal, self.registry, self.unit_hash, self.id_space)
        self._policy: tuple[bytes, Policy] | None = None

    @staticmethod
    def is_at(folder: Path) -> bool:
        """True too of one that has lost its ledger, which must not pass for an ordinary folder."""
        return any((folder / name).exists() for name in (LEDGER, _POLICY, _IDENTITY))

    @staticmethod
    def create(folder: Path, policy: Policy, identity: IdentityKey, credentials: Credentials) -> None:
        """All at once, so that a folder without a ledger can only mean that the ledger was lost."""
        with replacing(folder) as draft:
            write_private(draft / _POLICY, policy.to_toml())
            write_private(draft / _IDENTITY, identity.to_pem())
            credentials.write(draft / _CREDENTIALS)
            LEDGER_FORMAT.create(draft / LEDGER)
            database = Database(draft / LEDGER, LEDGER_FORMAT)
            database.run("INSERT INTO secret VALUES (?)", secret := os.urandom(32))
            # This also keeps a published head from confirming a guess at the log's contents.
            journal.Journal(database).append("create", secret_check=_check_of(secret))
            database.close()

    @property
    def policy(self) -> Policy:
        text = self.policy_path.read_bytes()
        if self._policy is None or self._policy[0] != text:
            self._policy = text, Policy.from_file(self.policy_path)
        return self._policy[1]

    @cached_property
    def identity_key(self) -> IdentityKey:
        if not self.identity_path.exists():
            raise StateError(f"{self.identity_path} is missing; join with a new invitation to make a new key")
        return IdentityKey.from_pem(self.identity_path.read_text(encoding="ascii", errors="replace"))

    def credentials(self) -> Credentials:
        return Credentials.read(self.credentials_path)

    @cached_property
    def _secret(self) -> bytes:
        """Checked against the log: a changed secret would bring forgotten units back and change groups."""
        secret, first = self.database.value("SELECT key FROM secret"), next(self.journal.entries(), None)
        if not (isinstance(secret, bytes) and first and _check_of(secret) in first.body):
            raise StateError(f"{self.database.description} is damaged: its secret has changed")
        return secret

    def job_secret(self, job: bytes) -> bytes:
        """Keys the units' groups, samples and draws, so that nobody outside can aim at one unit.

        It is the same after a restart, or a unit could be charged in one group and released in another.
        """
        return keyed_hash(self._secret, f"groups {job.hex()}")

    def unit_hash(self, unit: str) -> str:
        return keyed_hash(self._secret, f"unit {unit}").hex()

    def unit_keys(self, units: Sequence[str]) -> NDArray[np.uint64]:
        """The first 64 bits of each `unit_hash`."""
        hashes = keyed_hashes(self._secret, (f"unit {unit}" for unit in units))
        return np.frombuffer(b"".join(digest[:8] for digest in hashes), ">u8").astype(np.uint64)

    def location(self) -> str:
        """Differs in any copy of the folder, except one of the whole disk."""
        ledger, key = (self.folder / LEDGER).stat(), self.identity_path.stat()
        # A new file may get a deleted one's inode, but not its change time. Nothing writes to the key.
        return f"{ledger.st_ino} {key.st_ino} {key.st_ctime_ns}"

    def id_space(self, dataset: Dataset) -> IdSpace:
        declared = (self.policy.unit_kinds or {}).get(dataset.name)
        return IdSpace.of(dataset.name, dataset.task, dataset.options, declared)

    def dataset_folder(self, name: str) -> Path:
        folder = self.folder / "datasets" / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    def answers_folder(self, dataset: str) -> Path:
        return self.dataset_folder(dataset) / "answers"
