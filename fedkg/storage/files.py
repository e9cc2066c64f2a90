"""Writing files so that a crash leaves the old contents or the new, and only their owner can read them."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedkg.errors import StateError


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path at which to build a file or folder, which then takes the place of `path`."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise StateError(f"cannot write {path}: it is not an ordinary file")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as scratch:
            draft = Path(scratch, "new")
            yield draft
            for written in [*draft.rglob("*"), draft]:
                written.chmod(0o700 if written.is_dir() else 0o600)
                _flush(written)
            if draft.is_dir() and path.is_dir():
                shutil.move(path, Path(scratch, "old"))
            draft.replace(path)
            _flush(path.parent)
    except OSError as error:
        raise StateError(f"cannot write {path}: {error.strerror}") from None


def write_private(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def locked(path: Path, *, holder: str | None = None) -> Iterator[None]:
    """Waits for the lock or, given a name for its `holder`, refuses. The lock ends with the process."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if holder else 0))
        except BlockingIOError:
            raise StateError(f"{holder} is already running in {path.parent}") from None
        yield


@contextmanager
def read_locked(path: Path) -> Iterator[None]:
    """A lock that any number of processes may hold together."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def has_readers(path: Path) -> bool:
    """Whether some process is inside `read_locked`."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
