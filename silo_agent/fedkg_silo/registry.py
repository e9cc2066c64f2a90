"""The operator's decisions, read back from the audit log: whom to trust, which data, which model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedkg.errors import InputError
from fedkg.storage.journal import Entry, Journal
from fedkg_silo.ledger import RELEASE


@dataclass(frozen=True)
class Dataset:
    name: str
    task: str
    path: Path
    options: dict[str, Any]
    """Column types and formats, settled at registration so that no row can change them later."""
    forgotten: frozenset[str] = frozenset()
    """Keyed hashes of units' ids."""
    version: int = 0
    """The model in use, or 0."""
    newest_version: int = 0
    oldest_clean_version: int = 1
    """Earlier versions may know a unit that has since been forgotten."""
    fitted_job: str = ""
    """The last finished job whose model has been through the personal track."""
    cards_corrected: bool = True
    """False while the data set may have cards from release 0.1.0, which covered only a model's last job."""


@dataclass(frozen=True)
class Decisions:
    trusted: dict[str, str] = field(default_factory=dict)
    """Fingerprint -> the operator's name for it."""
    datasets: dict[str, Dataset] = field(default_factory=dict)
    offers: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The jobs that have asked for approval, by hash."""
    approved: frozenset[str] = frozenset()

    def after(self, entry: Entry) -> "Decisions":
        fields = entry.fields
        match entry.event:
            case "trust":
                return replace(self, trusted=self.trusted | {fields["fingerprint"]: fields["name"]})
            case "distrust":
                return replace(
                    self, trusted={f: n for f, n in self.trusted.items() if f != fields["fingerprint"]}
                )
            case "offer":
                return replace(self, offers=self.offers | {fields["job"]: fields})
            case "approve":
                return replace(self, approved=self.approved | {fields["job"]})
            case "register":
                new = Dataset(fields["dataset"], fields["task"], Path(fields["path"]), fields["options"])
                new = replace(new, cards_corrected=fields.get("cards_corrected", False))
                old = self.datasets.get(new.name, new)
                return self._with(replace(old, path=new.path, options=new.options))
            case "restore":
                # A backup holds no personal models.
                return replace(self, datasets={n: replace(d, version=0) for n, d in self.datasets.items()})
            case event if event in _CHANGES:
                dataset = self.datasets[fields["dataset"]]
                return self._with(replace(dataset, **_CHANGES[event](dataset, fields)))
        return self

    def _with(self, dataset: Dataset) -> "Decisions":
        return replace(self, datasets=self.datasets | {dataset.name: dataset})

    def dataset(self, name: str | None) -> Dataset:
        """The data set of that name, or the only one."""
        if not self.datasets:
            raise InputError("this silo has no data; register it with `fedkg silo join --data FILE`")
        if name is None and len(self.datasets) == 1:
            return next(iter(self.datasets.values()))
        if name not in self.datasets:
            raise InputError(f"choose a data set with --dataset: {', '.join(self.datasets)}")
        return self.datasets[name]


_CHANGES: dict[str, Callable[[Dataset, dict[str, Any]], dict[str, Any]]] = {
    "promote": lambda old, new: {
        "version": new["version"],
        "newest_version": max(old.newest_version, new["version"]),
    },
    "fitted": lambda _, new: {"fitted_job": new["job"]},
    "correct": lambda *_: {"cards_corrected": True},
    "forget": lambda old, new: {
        "forgotten": old.forgotten | set(new["units"]),
        "oldest_clean_version": old.newest_version + 1,
    },
}


class Registry:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._seen = 0
        self._decisions = Decisions()

    def now(self) -> Decisions:
        """Includes what other processes have decided."""
        with self._journal.database.lock:
            head = self._journal.head().number
            for entry in self._journal.entries(after=self._seen, skip=RELEASE):
                self._decisions, self._seen = self._decisions.after(entry), entry.number
            self._seen = max(self._seen, head)
            return self._decisions
