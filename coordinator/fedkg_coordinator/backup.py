"""One encrypted file with all that a coordinator needs, the authority's key included."""

import zipfile
import zlib
from pathlib import Path

from fedkg.errors import FedkgError, InputError
from fedkg.storage.archive import ArchiveFormat, Passphrase
from fedkg.storage.files import replacing
from fedkg_coordinator.home import AUTHORITY, AUTHORITY_KEY, SETTINGS, STORE, Home, check_unused
from fedkg_coordinator.roster import Standing
from fedkg_coordinator.states import RUNNABLE, JobState
from fedkg_crypto.errors import SecurityError

_FORMAT = ArchiveFormat(kind="coordinator", version=2)
_FILES = (SETTINGS, AUTHORITY_KEY, AUTHORITY)


def back_up(home: Home, path: Path, passphrase: Passphrase) -> None:
    """Safe while the coordinator runs."""
    with _FORMAT.writing(path, passphrase) as archive:
        archive.add(STORE, home.database)
        for name in _FILES:
            archive.add(name, home.folder / name)


def _extract_version_1(path: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.comment != b"fedkg coordinator backup 1":
                raise InputError("it is not marked as one")
            archive.extractall(folder, [*_FILES, STORE])
    # RuntimeError is for a damaged header, which may claim a password or an unknown method.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError) as error:
        raise InputError(str(error) or "it is cut short") from None


def restore(path: Path, folder: Path, passphrase: Passphrase | None = None) -> None:
    """Revocations, used invitations and steps since the backup are lost, so nothing goes on by itself.

    Only a backup of version 1, a plain zip file, has no passphrase.
    """
    check_unused(folder)
    with replacing(folder) as draft:
        if passphrase:
            _FORMAT.extract(path, draft, passphrase)
        try:
            if not passphrase:
                _extract_version_1(path, draft)
            home = Home(draft)
            home.database.check()
            fingerprint = home.authority.certificate.x509.subject.rfc4514_string()
        except (FileNotFoundError, FedkgError, SecurityError) as error:
            raise InputError(f"{path} is not a sound backup: {error}") from None
        with home.database.transaction():
            run = home.database.run
            run("UPDATE members SET standing = ? WHERE standing = ?", Standing.UNCONFIRMED, Standing.APPROVED)
            run("DELETE FROM invitations")
            run("UPDATE jobs SET restored = 1")
            for state in RUNNABLE:
                run(
                    "UPDATE jobs SET state = ?, why = 'restored from a backup' WHERE state = ?",
                    JobState.PAUSED,
                    state,
                )
            home.journal.append("restore", authority=fingerprint)
        home.database.close()
