"""Writes a data folder: `silos/<name>.csv`, and beside it the task's public table."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedkg.errors import InputError
from fedkg.tables.write import write_csv

Columns = Mapping[str, Any]


def require_vacant(folder: Path) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty; choose a new folder, so that no data is mixed or lost")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def write_folder(folder: Path, silos: Iterable[tuple[str, Columns]], public: Mapping[str, Columns]) -> None:
    """Fill a new or empty folder. `silos` appears last and at once, so an interrupted run leaves no half."""
    require_vacant(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            (Path(scratch) / "silos").mkdir()
            for name, columns in silos:
                write_csv(columns, Path(scratch, "silos", f"{name}.csv"))
            for name, columns in public.items():
                write_csv(columns, Path(scratch, name))
            for name in (*public, "silos"):
                Path(scratch, name).rename(folder / name)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
