"""A list of a folder's files with their digests, as `sha256sum` writes it.

safetensors has no checksum of its own, so a damaged file would give wrong answers instead of an error.
"""

from pathlib import Path

from fedkg.errors import InputError
from fedkg_crypto.hashing import sha256

_LIST = "SHA256SUMS"


def _line(path: Path) -> str:
    return f"{sha256(path.read_bytes()).hex()}  {path.name}"


def write_checksums(folder: Path) -> None:
    lines = [f"{_line(path)}\n" for path in sorted(folder.iterdir()) if path.name != _LIST]
    (folder / _LIST).write_text("".join(lines), encoding="ascii")


def check_checksums(folder: Path) -> None:
    try:
        present = {path.name: path for path in folder.iterdir()}
        for line in (folder / _LIST).read_text(encoding="ascii", errors="replace").splitlines():
            name = line.partition("  ")[2]
            if name not in present or line != _line(present[name]):
                raise InputError(f"{name!r:.80} in {folder} is missing, damaged, or from another model")
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
