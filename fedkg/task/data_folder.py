"""A data folder for `demo` and `simulate`: `silos/<name>.csv`, and the task's public table beside them."""

from pathlib import Path

from fedkg.errors import InputError
from fedkg.service.names import checked_name
from fedkg.task.base import Task

_ENDINGS: tuple[str, ...] = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz", ".parquet", ".xlsx")
_ENDINGS += (".csv.zip", ".geojson", ".geojsonl", ".geoparquet", ".inter", ".item")


def _tables(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.~]*")):
        ending = next(filter(path.name.lower().endswith, _ENDINGS), "")
        # A folder holds one table in parts.
        if ending or (path.is_dir() and not path.name.startswith("_")):
            name = path.name[: len(path.name) - len(ending)]
            if found.setdefault(name, path) != path:
                raise InputError(f"both {found[name]} and {path} hold {name}; keep one")
    return found


def silo_files(folder: Path) -> dict[str, Path]:
    if not (files := _tables(folder / "silos")):
        raise InputError(f"{folder / 'silos'} holds no tables; `fedkg split` makes such a folder")
    return {checked_name(name): path for name, path in files.items()}


def public_file(task: Task, folder: Path) -> Path | None:
    if task.public_file is None:
        return None
    return _tables(folder).get(Path(task.public_file).stem, folder / task.public_file)
