"""Encrypted backups: a line that marks the format, a line of JSON, then an encrypted tar stream.

Both lines are authenticated with the stream. Writing puts nothing unencrypted beside the backup.
"""

import io
import json
import os
import tarfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import IO, Self

from fedkg.errors import InputError
from fedkg.storage.database import Database
from fedkg.storage.files import replacing
from fedkg_crypto.encryption import decrypting, encrypting, key_from
from fedkg_crypto.errors import SecurityError

_MARK = b"fedkg encrypted backup 1\n"
_MAX_HEADER_BYTES = 1 << 14
_MIN_PASSPHRASE, _SALT_BYTES = 12, 16


@dataclass(frozen=True)
class Passphrase:
    text: str = field(repr=False)
    key_file: Path | None = None
    """Where it is kept, if it was generated. A backup records this, so that a restore can find it."""
    ahead: tuple[bytes, Callable[[], bytes]] | None = field(default=None, repr=False)
    """A salt, and a function that waits for its key."""

    def deriving(self, salt: bytes | None = None) -> Self:
        """Starts on the key for this salt, or a new one. scrypt holds the GIL, so it gets a process."""
        salt = salt or os.urandom(_SALT_BYTES)
        context = get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        with sender:
            context.Process(target=lambda: sender.send_bytes(key_from(self.text, salt)), daemon=True).start()
        return replace(self, ahead=(salt, cache(receiver.recv_bytes)))

    def new_salt(self) -> bytes:
        return self.ahead[0] if self.ahead else os.urandom(_SALT_BYTES)

    def key(self, salt: bytes) -> bytes:
        if self.ahead and self.ahead[0] == salt:
            # If that process failed, the same work here says why.
            with suppress(EOFError):
                return self.ahead[1]()
        return key_from(self.text, salt)


@dataclass(frozen=True, kw_only=True)
class Header:
    kind: str
    version: int
    salt: bytes
    key_file: Path | None
    raw: bytes


def _contents(source: Path | bytes | Database) -> AbstractContextManager[IO[bytes]]:
    if isinstance(source, Database):
        return source.snapshot()
    return _opened(source) if isinstance(source, Path) else io.BytesIO(source)


class Writer:
    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar

    def add(self, name: str, source: Path | bytes | Database) -> None:
        """A file, bytes, or a consistent snapshot of a database that may be in use."""
        with _contents(source) as file:
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = file.seek(0, os.SEEK_END), 0o600
            file.seek(0)
            self._tar.addfile(entry, file)


@dataclass(frozen=True, kw_only=True)
class ArchiveFormat:
    kind: str
    """Whose backup it is, as in "coordinator"."""
    version: int
    """Of the contents. Older ones are extracted too, and their reader migrates them."""

    @contextmanager
    def writing(self, path: Path, passphrase: Passphrase) -> Iterator[Writer]:
        if len(passphrase.text) < _MIN_PASSPHRASE:
            raise InputError(f"a backup's passphrase needs at least {_MIN_PASSPHRASE} characters")
        if passphrase.key_file and passphrase.key_file.resolve() == path.resolve():
            raise InputError(f"{path} is the backups' key; give the backup another name")
        salt, key_file = passphrase.new_salt(), passphrase.key_file and str(passphrase.key_file.resolve())
        fields = {"kind": self.kind, "version": self.version, "salt": salt.hex(), "key_file": key_file}
        header = _MARK + json.dumps(fields).encode() + b"\n"
        with replacing(path) as draft, draft.open("wb") as file:
            file.write(header)
            with (
                encrypting(file, passphrase.key(salt), header) as stream,
                tarfile.open(fileobj=stream, mode="w|") as tar,
            ):
                yield Writer(tar)

    def extract(self, path: Path, folder: Path, passphrase: Passphrase) -> int:
        """Gives the contents' version. After an error `folder` is incomplete, so pass a draft."""
        with _opened(path) as file:
            header = _header(file, path)
            if header.kind != self.kind:
                raise InputError(f"{path} is the backup of a {header.kind!s:.20}, not of a {self.kind}")
            if header.version > self.version:
                raise InputError(f"{path} has format {header.version}, and this fedkg reads {self.version}")
            try:
                with (
                    decrypting(file, passphrase.key(header.salt), header.raw) as stream,
                    tarfile.open(fileobj=stream, mode="r|") as tar,
                ):
                    tar.extractall(folder, filter="data")
            except (SecurityError, tarfile.TarError) as error:
                raise InputError(f"cannot open {path}: {error}") from None
        return header.version


def is_encrypted(path: Path) -> bool:
    with _opened(path) as file:
        return file.read(len(_MARK)).startswith(_MARK.removesuffix(b"1\n"))


def read_header(path: Path) -> Header:
    """Not authenticated until the backup is extracted."""
    with _opened(path) as file:
        return _header(file, path)


def _opened(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _header(file: IO[bytes], path: Path) -> Header:
    if file.read(len(_MARK)) != _MARK:
        raise InputError(f"{path} is not a sound backup, or is from a later release of fedkg")
    line = file.readline(_MAX_HEADER_BYTES)
    try:
        fields = json.loads(line)
        return Header(
            kind=fields["kind"],
            version=int(fields["version"]),
            salt=bytes.fromhex(fields["salt"]),
            key_file=Path(fields["key_file"]) if fields["key_file"] else None,
            raw=_MARK + line,
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise InputError(f"{path} is not a sound backup: its header is damaged") from None
