"""The personal track's one way to a silo's file: new data is compared with the last that was accepted.

A job reads the file without this check, because what a silo releases must not depend on a silo-wide figure.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.storage.files import locked, write_private
from fedkg.tables.location import find_parts
from fedkg.task.registry import get_task
from fedkg_crypto.hashing import sha256
from fedkg_silo import datasets
from fedkg_silo.data_summary import DataSummary
from fedkg_silo.home import Home
from fedkg_silo.registry import Dataset


class DataFault(InputError):
    """The file is missing, unreadable, or has lost much of the data that was last accepted."""


class DataStatus(Settings):
    format: Literal[1] = 1
    accepted: DataSummary | None = None
    stamp: str = ""
    """The `stamp_of` the file that was accepted."""
    fault: str | None = None
    """Why the file was rejected when it was last read."""


def stamp_of(dataset: Dataset) -> str:
    """A fingerprint that changes whenever a file, a part, a joined table or the registration does.

    It cannot detect a change in a database.
    """
    files = [*(() if dataset.is_query else [dataset.path]), *(dataset.options.get("joined") or ())]
    try:
        state = " ".join(_files_stamp(Path(each)) for each in files)
    except (OSError, InputError):
        return "missing"
    return f"{dataset.path} {state} {dataset.registrations}"


def _files_stamp(path: Path) -> str:
    if (parts := find_parts(path)) is not None:
        return sha256(repr([(part.name, _files_stamp(part.path)) for part in parts]).encode()).hex()
    found = path.stat()
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


class Intake:
    def __init__(self, home: Home, dataset: str) -> None:
        self._home, self._name = home, dataset
        self.path: Path = home.dataset_folder(dataset) / "data.json"

    def status(self) -> DataStatus:
        try:
            return DataStatus.parse(self.path.read_bytes(), self.path)
        except FileNotFoundError:
            return DataStatus()

    def accept(
        self, *, strict: bool = False, force: bool = False, following: bool = False
    ) -> tuple[Any, str]:
        """The table less the forgotten units, and its stamp. Later data is compared with this.

        A database query gets a new stamp each time, which tells model servers to run it again. They pass
        `following`, which keeps the stamp.
        """
        with self._recording_faults():
            table, status = self.read(strict=strict, force=force)
            if self._home.registry.now().dataset(self._name).is_query:
                stamp = self.status().stamp if following else f"{status.stamp} {time.time_ns()}"
                status = status.model_copy(update={"stamp": stamp})
            self._store(status)
        return table, status.stamp

    def check(self) -> None:
        """Records or clears the file's fault. It accepts the data only if none was accepted before."""
        with self._recording_faults():
            old, (_, new) = self.status(), self.read(strict=False)
            self._store(old.model_copy(update={"fault": None}) if old.accepted else new)

    def read(self, *, strict: bool, force: bool = False) -> tuple[Any, DataStatus]:
        """The table, and the status that accepting it would lead to. Stores nothing."""
        dataset = self._home.registry.now().dataset(self._name)
        task, stamp = get_task(dataset.task), stamp_of(dataset)
        try:
            whole = datasets.read_whole(dataset, strict=strict)
        except InputError as error:
            raise DataFault(str(error)) from None
        table = datasets.without_forgotten(self._home, dataset, whole)
        summary = DataSummary.of(task, table, len(self._home.forgotten.hashes(dataset)))
        if not force:
            accepted = self.status().accepted
            collapse = summary.collapse_since(accepted) if accepted else None
            if not (summary.units or task.unit_spans(whole).ids) and (not accepted or accepted.units):
                collapse = collapse or "it has no usable rows"
            if collapse:
                raise DataFault(
                    f"{dataset.path} is rejected: {collapse}. "
                    "Mend it, or accept it with `fedkg silo refresh --force`"
                )
        return table, DataStatus(accepted=summary, stamp=stamp)

    @contextmanager
    def _recording_faults(self) -> Iterator[None]:
        with locked(self.path.with_suffix(".lock")):
            try:
                yield
            except (DataFault, MemoryError) as error:
                fault = str(error) if isinstance(error, DataFault) else "reading it ran out of memory"
                self._store(self.status().model_copy(update={"fault": fault}))
                raise

    def _store(self, status: DataStatus) -> None:
        write_private(self.path, status.model_dump_json())
