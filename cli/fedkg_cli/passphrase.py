"""The passphrase of a backup: from a file, a prompt or the environment, or else a generated key."""

import os
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg.errors import InputError, StateError
from fedkg_cli.display import note, printable

if TYPE_CHECKING:
    from fedkg.storage.archive import Passphrase

PassphraseFile = Annotated[
    Path | None,
    typer.Option(
        "--passphrase-file",
        metavar="FILE",
        help="The backup's passphrase or key; - asks for it. "
        "Default: FEDKG_PASSPHRASE, or else backup.key in the home folder, which is generated.",
    ),
]

_KEY_FILE = "backup.key"


def for_backup(file: Path | None, home: Path, side: str) -> "Passphrase":
    """Call it before the slow imports, since the key is derived meanwhile."""
    from fedkg.storage.archive import Passphrase
    from fedkg.storage.files import locked, write_private

    if not (home / side).is_dir():
        raise StateError(f"there is no {side} in {home / side} to back up")
    if (text := _given(file, confirm=True)) is not None:
        return Passphrase(text).deriving()
    key_file = home / _KEY_FILE
    # Two first backups at once must not each make a key.
    with locked(home / "backup.lock"):
        if not key_file.exists():
            write_private(key_file, f"{secrets.token_urlsafe(32)}\n")
    return Passphrase(_read(key_file), key_file).deriving()


def note_backup(backup: Path, passphrase: "Passphrase") -> None:
    if passphrase.key_file:
        note(f"Wrote {backup}, encrypted with the key in {passphrase.key_file}.")
        note("Copy that key to another machine, apart from the backup. Nothing can be restored without it.")
    else:
        note(f"Wrote {backup}, encrypted with your passphrase. Nothing can be restored without it.")


def for_restore(file: Path | None, backup: Path, home: Path) -> "Passphrase":
    """As for `for_backup`."""
    from fedkg.storage.archive import read_header

    header = read_header(backup)
    return _found(file, backup, home, header.key_file).deriving(header.salt)


def _found(file: Path | None, backup: Path, home: Path, made_with: Path | None) -> "Passphrase":
    from fedkg.storage.archive import Passphrase

    if (text := _given(file, confirm=False)) is not None:
        return Passphrase(text)
    if made_with is None:
        if sys.stdin.isatty():
            return Passphrase(_ask(confirm=False))
        raise InputError(f"{backup} needs its passphrase: pass --passphrase-file, or set FEDKG_PASSPHRASE")
    # The header is not authenticated yet, so it may point only at a file that is named like a key.
    for key_file in made_with.parent / _KEY_FILE, home / _KEY_FILE:
        if os.path.isfile(key_file):  # noqa: PTH113  # Path.is_file raises on another user's folder.
            return Passphrase(_read(key_file), key_file)
    raise InputError(
        f"{backup} was encrypted with the key in {printable(str(made_with))}, which is not on this machine: "
        "pass your copy of it as --passphrase-file"
    )


def _given(file: Path | None, *, confirm: bool) -> str | None:
    if file is None:
        text = os.environ.get("FEDKG_PASSPHRASE")
        return text and text.strip()
    return _ask(confirm=confirm) if str(file) == "-" else _read(file)


def _ask(*, confirm: bool) -> str:
    if not sys.stdin.isatty():
        return sys.stdin.readline().strip()
    return str(typer.prompt("Passphrase", hide_input=True, confirmation_prompt=confirm, err=True)).strip()


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig").strip()
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text") from None
