"""One encrypted file with all that a coordinator needs, the authority's key included.

A hand-over is a backup of a stopped coordinator that will not run again. Nothing can have happened since,
so its restore keeps members approved and jobs running.
"""

import time
import zipfile
import zlib
from datetime import timedelta
from pathlib import Path

from fedkg.errors import FedkgError, InputError
from fedkg.storage.archive import ArchiveFormat, Passphrase
from fedkg.storage.files import locked, replacing
from fedkg_coordinator import authorities, moving
from fedkg_coordinator.home import LOCK, SETTINGS, STORE, Home, check_unused
from fedkg_coordinator.roster import Standing
from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_coordinator.states import RUNNABLE, JobState
from fedkg_crypto.certificates import CLOCK_TOLERANCE
from fedkg_crypto.errors import SecurityError

_FORMAT = ArchiveFormat(kind="coordinator", version=2)
HAND_OVER_LIFETIME = timedelta(days=1)
"""Later it restores like any backup, since the file may by then have been used, and be out of date."""


def back_up(home: Home, path: Path, passphrase: Passphrase) -> None:
    """Safe while the coordinator runs."""
    _write(home, path, passphrase, home.folder / SETTINGS)


def hand_over(home: Home, path: Path, passphrase: Passphrase) -> CoordinatorSettings:
    """Gives the settings on the new machine, which has the announced address if there is one."""
    with locked(home.folder / LOCK, holder="a coordinator"):
        settings = moving.settings_after(home)
        # Marked first, so that no crash leaves both a hand-over and a folder that still runs.
        first = home.handed_over_at is None
        if first:
            with home.database.transaction():
                home.database.run("INSERT INTO hand_over VALUES (?)", time.time())
                home.journal.append("hand over", address=settings.address)
        try:
            _write(home, path, passphrase, settings.to_toml().encode())
        except FedkgError:
            if first:
                _go_on(home, "hand-over failed")
            raise
    return settings


def take_back(home: Home) -> None:
    """The other machine may have run meanwhile, so this folder is treated as a restored backup."""
    if home.handed_over_at is None:
        raise InputError("this coordinator has not been handed over")
    _hold(home)


def _write(home: Home, path: Path, passphrase: Passphrase, settings: Path | bytes) -> None:
    with _FORMAT.writing(path, passphrase) as archive:
        archive.add(STORE, home.database)
        archive.add(SETTINGS, settings)
        archive.add(authorities.FILE, home.authorities.model_dump_json(indent=2).encode())


def _extract_version_1(path: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.comment != b"fedkg coordinator backup 1":
                raise InputError("it is not marked as one")
            archive.extractall(folder, [SETTINGS, STORE, *authorities.VERSION_1_FILES])
    # RuntimeError is for a damaged header, which may claim a password or an unknown method.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError) as error:
        raise InputError(str(error) or "it is cut short") from None


def restore(path: Path, folder: Path, passphrase: Passphrase | None = None) -> bool:
    """Whether it was a fresh hand-over. Only a backup of version 1, a plain zip file, has no passphrase."""
    check_unused(folder)
    with replacing(folder) as draft:
        if passphrase:
            _FORMAT.extract(path, draft, passphrase)
        try:
            if not passphrase:
                _extract_version_1(path, draft)
            home = Home(draft)
            home.database.check()
            _ = home.authorities.trusted
        except (FileNotFoundError, FedkgError, SecurityError) as error:
            raise InputError(f"{path} is not a sound backup: {error}") from None
        age = timedelta(seconds=time.time() - (home.handed_over_at or 0))
        if fresh := -CLOCK_TOLERANCE < age < HAND_OVER_LIFETIME:
            _go_on(home, "take over")
        else:
            _hold(home)
        home.database.close()
    return fresh


def _go_on(home: Home, event: str) -> None:
    with home.database.transaction():
        home.database.run("DELETE FROM hand_over")
        home.journal.append(event, authority=home.authority.certificate.name)


def _hold(home: Home) -> None:
    """Revocations, used invitations and steps since the backup are lost, so nothing goes on by itself."""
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
        _go_on(home, "restore")
