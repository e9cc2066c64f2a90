"""One encrypted file with a silo's keys, policy, ledger, shared models and statistics.

Personal models stay out: they hold users' rows, which a backup would keep past an erasure. The agent fits
them again from the shared model.
"""

from pathlib import Path

from fedkg.errors import FedkgError, InputError, StateError
from fedkg.storage.archive import ArchiveFormat, Passphrase
from fedkg.storage.files import replacing
from fedkg_crypto.errors import SecurityError
from fedkg_silo.home import LEDGER, Home
from fedkg_silo.intake import Intake

_FORMAT = ArchiveFormat(kind="silo", version=1)


def back_up(home: Home, path: Path, passphrase: Passphrase) -> None:
    """Safe while the agent runs."""
    home.balances.check()
    with _FORMAT.writing(path, passphrase) as archive:
        # Before the ledger, which then has a receipt for every model in the backup.
        for name in home.registry.now().datasets:
            for folder in home.dataset_folder(name) / "shared", *home.answers_folder(name).glob("[!.]*"):
                for file, data in _whole(folder).items():
                    archive.add(str(file.relative_to(home.folder)), data)
            if (status := Intake(home, name).path).exists():
                archive.add(str(status.relative_to(home.folder)), status.read_bytes())
        archive.add(LEDGER, home.database)
        kept = home.policy_path, home.identity_path, home.credentials_path
        for file in (*kept, *filter(Path.exists, [home.token_path])):
            archive.add(file.name, file)


def _whole(folder: Path) -> dict[Path, bytes]:
    """The files of a folder that the agent may replace at any moment, all from one version of it."""
    previous = None
    while True:
        try:
            files = {file: file.read_bytes() for file in sorted(folder.glob("*"))}
        except FileNotFoundError:
            continue
        if files == previous:
            return files
        previous = files


def restore(path: Path, folder: Path, passphrase: Passphrase) -> list[int]:
    """Gives the jobs that were under way at the backup. They end as wholly spent."""
    if folder.exists() and any(folder.iterdir()):
        raise StateError(
            f"{folder} already holds a silo, whose ledger may be newer; if it is damaged, move it away first"
        )
    with replacing(folder) as draft:
        _FORMAT.extract(path, draft, passphrase)
        try:
            home = Home(draft)
            home.database.check()
            home.balances.check()
            fingerprint = home.identity_key.identity.fingerprint
        except (FedkgError, SecurityError) as error:
            raise InputError(f"{path} is not a sound backup: {error}") from None
        with home.database.transaction():
            forfeited = home.ledger.forfeit_open_jobs()
            home.journal.append("restore", fingerprint=fingerprint)
        home.database.close()
    return forfeited
