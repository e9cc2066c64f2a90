"""One zip file with all that a coordinator needs. It holds the authority's key, so guard it like that."""

import tempfile
import zipfile
import zlib
from pathlib import Path

from fedkg.errors import FedkgError, InputError
from fedkg.storage.files import replacing
from fedkg_coordinator.home import AUTHORITY, AUTHORITY_KEY, SETTINGS, STORE, Home, check_unused
from fedkg_coordinator.roster import Standing
from fedkg_coordinator.states import RUNNABLE, JobState
from fedkg_crypto.errors import SecurityError

_FORMAT = b"fedkg coordinator backup 1"
_FILES = (SETTINGS, AUTHORITY_KEY, AUTHORITY)


def back_up(home: Home, path: Path) -> None:
    """Safe while the coordinator runs."""
    with (
        replacing(path) as draft,
        tempfile.TemporaryDirectory(dir=draft.parent) as scratch,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        archive.comment = _FORMAT
        home.database.copy_to(Path(scratch, STORE))
        archive.write(Path(scratch, STORE), STORE)
        for name in _FILES:
            archive.write(home.folder / name, name)


def restore(path: Path, folder: Path) -> None:
    """Revocations, used invitations and steps since the backup are lost, so nothing goes on by itself."""
    check_unused(folder)
    with replacing(folder) as draft:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.comment != _FORMAT:
                    raise InputError("it is not marked as one of format 1")
                archive.extractall(draft, [*_FILES, STORE])
            home = Home(draft)
            home.database.check()
            fingerprint = home.authority.certificate.x509.subject.rfc4514_string()
        except (
            FileNotFoundError,
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            RuntimeError,  # For a damaged header, which may claim a password or an unknown method.
            KeyError,
            FedkgError,
            SecurityError,
        ) as error:
            raise InputError(f"{path} is not a sound backup: {str(error) or 'it is cut short'}") from None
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
