"""Where a table is: a file, a folder or glob of parts, or a database."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from fedkg.errors import InputError

Location = Path | str
"""A URL stays text, since a `Path` would drop one of its slashes."""

_URL = re.compile(r"(?i)\s*(?:jdbc:)?([a-z][a-z0-9]+)(?:\+\w+)?://(.*)", re.DOTALL)
# An unescaped password may hold any character, so this errs towards refusing.
_PASSWORD = re.compile(r"(?i)^\s*[\w+:]{2,}:/+[^/\s]*:(\S*|[^#]*)@|^[^#]*(^|[\s?&;])((ssl)?password|pwd)\s*=")
# Brackets count only around a range: `sales[1].csv`, once deleted, must not come to mean `sales1.csv`.
_WILDCARD = re.compile(r"[*?]|\[!?\w-\w\]")
_NOT_DATA = (".", "_", "~$")
"""Hidden files, the markers of Spark and Hadoop, and Excel's locks."""


@dataclass(frozen=True)
class Url:
    scheme: str
    address: str
    """All between `://` and `#`."""
    query: str
    """All after `#`."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}" + f"#{self.query}" * bool(self.query)

    @property
    def file(self) -> Path:
        """An SQLite database's. As in SQLAlchemy, three slashes start a relative path and four a full one."""
        return Path(self.address.removeprefix("/"))


def as_url(source: object) -> Url | None:
    """Raises, without repeating it, if `source` holds a password. Call this before naming a source."""
    if not isinstance(source, str | os.PathLike):
        return None
    if _PASSWORD.search(str(source)) or _PASSWORD.search(unquote(str(source))):
        raise InputError(
            "the database's URL holds a password, which other users of this machine could see;"
            " leave it out, and use --password-file FILE or the variable PGPASSWORD"
        )
    if not (found := _URL.fullmatch(str(source))):
        return None
    scheme, (address, _, query) = found[1].lower(), found[2].partition("#")
    if scheme not in ("postgresql", "postgres", "sqlite"):
        raise InputError(f"cannot read from {scheme}://; give a file, postgresql://... or sqlite:///...")
    return Url(scheme, address, query)


def located(source: Location) -> Location:
    """The same table from any working folder."""
    if not (url := as_url(source)):
        return Path(source).absolute()
    return str(Url(url.scheme, f"/{url.file.absolute()}", url.query) if url.scheme == "sqlite" else url)


@dataclass(frozen=True)
class Part:
    path: Path
    name: str
    """Its path within the folder."""

    @property
    def constants(self) -> dict[str, str]:
        """The columns that Hive partitioning keeps in folders' names, as in `store=12/part-0.parquet`."""
        pairs = (folder.split("=", 1) for folder in Path(self.name).parts[:-1] if "=" in folder)
        return {unquote(k): "" if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}


def find_parts(path: Path) -> list[Part] | None:
    """The files of a folder or glob that are not empty, by name. None for a single file."""
    if path.is_dir():
        root, tops = path, [path]
    elif path.exists() or not _WILDCARD.search(str(path)):
        return None
    else:
        # Folders that exist are taken literally, whatever their names hold.
        root = next(folder for folder in path.parents if folder.is_dir())
        matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        tops = [root / each for each in matches if not any(n.startswith(_NOT_DATA) for n in Path(each).parts)]
    if (root / "_delta_log").exists():
        raise InputError("a Delta table, whose files also hold deleted rows; export it as plain Parquet")
    files = sorted({file for top in tops for file in _files(top)})
    return [Part(file, os.path.relpath(file, root)) for file in files if file.stat().st_size]


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        if not child.name.startswith(_NOT_DATA):
            yield from _files(child)
