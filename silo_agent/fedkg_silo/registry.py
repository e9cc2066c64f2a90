"""The operator's decisions, read back from the audit log: whom to trust, which data, which model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fedkg.errors import InputError
from fedkg.storage.journal import Entry, Journal
from fedkg.tables.location import Location, as_url, located
from fedkg_silo.ledger import RELEASE

_REJECTED_KEPT, _GAINS_KEPT = 20, 60


class Erasure(NamedTuple):
    time: str
    forgotten: int
    """How many units had been forgotten after it."""


@dataclass(frozen=True)
class Dataset:
    name: str
    task: str
    path: Location
    options: dict[str, Any]
    """Column types and formats, settled at registration so that no row can change them later."""
    registrations: int = 0
    forgotten: frozenset[str] = frozenset()
    """Keyed hashes of the ids that were forgotten while it was registered. `Home.forgotten` has them all."""
    unfitted_erasures: tuple[Erasure, ...] = ()
    """Those that came after the newest version's data was read."""
    version: int = 0
    """The model in use, or 0."""
    newest_version: int = 0
    oldest_clean_version: int = 1
    """Earlier versions may know a unit that this one does not, and are deleted."""
    rejected: tuple[dict[str, Any], ...] = ()
    """The audit log's entries for the latest fits that did worse than the model in use."""
    rejected_in_a_row: int = 0
    fitted_job: str = ""
    """The last finished job whose model has been through the personal track."""
    gains: tuple[dict[str, Any], ...] = ()
    """The audit log's latest entries for the gain from joining."""
    cards_corrected: bool = True
    """False while the data set may have cards from release 0.1.0, which covered only a model's last job."""

    @property
    def is_query(self) -> bool:
        return bool(self.options.get("query") or as_url(self.path))

    @property
    def measured_job(self) -> str:
        """The last job whose gain the silo has tried to measure."""
        return str(self.gains[-1]["job"]) if self.gains else ""

    @property
    def pending_erasures(self) -> tuple[Erasure, ...]:
        """Those whose units the versions may know."""
        return self.unfitted_erasures if self.version else ()


@dataclass(frozen=True)
class Decisions:
    trusted: dict[str, str] = field(default_factory=dict)
    """Fingerprint -> the operator's name for it."""
    datasets: dict[str, Dataset] = field(default_factory=dict)
    removed: dict[str, Dataset] = field(default_factory=dict)
    """One that is registered again goes on from here, so that no version number is used twice."""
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
                new = Dataset(fields["dataset"], fields["task"], located(fields["path"]), fields["options"])
                new = replace(new, cards_corrected=fields.get("cards_corrected", False))
                old = (self.removed | self.datasets).get(new.name, new)
                count = old.registrations + 1
                return self._with(replace(old, path=new.path, options=new.options, registrations=count))
            case "restore":
                # A backup holds no personal models.
                return replace(self, datasets={n: replace(d, version=0) for n, d in self.datasets.items()})
            case "remove":
                old, others = self.datasets[fields["dataset"]], dict(self.datasets)
                del others[old.name]
                gone = replace(old, version=0, oldest_clean_version=old.newest_version + 1, fitted_job="")
                gone = replace(gone, rejected=(), rejected_in_a_row=0, gains=())
                return replace(self, datasets=others, removed=self.removed | {old.name: gone})
            case event if event in _CHANGES and fields["dataset"] in self.datasets:
                dataset = self.datasets[fields["dataset"]]
                return self._with(replace(dataset, **_CHANGES[event](dataset, fields)))
        return self

    def _with(self, dataset: Dataset) -> "Decisions":
        removed = {name: each for name, each in self.removed.items() if name != dataset.name}
        return replace(self, datasets=self.datasets | {dataset.name: dataset}, removed=removed)

    def even_if_removed(self, name: str) -> Dataset:
        return self.removed.get(name) or self.dataset(name)

    def dataset(self, name: str | None) -> Dataset:
        """The data set of that name, or the only one."""
        if not self.datasets:
            raise InputError("this silo has no data; register it with `fedkg silo join --data FILE`")
        if name is None and len(self.datasets) == 1:
            return next(iter(self.datasets.values()))
        if name not in self.datasets:
            raise InputError(f"choose a data set with --dataset: {', '.join(self.datasets)}")
        return self.datasets[name]


def _promoted(old: Dataset, entry: dict[str, Any]) -> dict[str, Any]:
    version = entry["version"]
    changes = {"version": version, "rejected_in_a_row": 0}
    if version <= old.newest_version:  # A rollback.
        return changes
    # Release 0.1.0 let no erasure in during a fit, and so did not record how many a fit covered.
    covered = entry.get("forgotten", len(old.forgotten))
    left = tuple(erasure for erasure in old.unfitted_erasures if erasure.forgotten > covered)
    oldest = old.oldest_clean_version if left == old.unfitted_erasures else version
    return changes | {"newest_version": version, "unfitted_erasures": left, "oldest_clean_version": oldest}


def _forgot(old: Dataset, entry: dict[str, Any]) -> dict[str, Any]:
    forgotten = old.forgotten | set(entry["units"])
    erasures = (*old.unfitted_erasures, Erasure(entry["time"], len(forgotten)))
    # Release 0.1.0, whose entries have no `ids`, deleted every version at once.
    oldest = old.oldest_clean_version if "ids" in entry else old.newest_version + 1
    return {"forgotten": forgotten, "unfitted_erasures": erasures, "oldest_clean_version": oldest}


_CHANGES: dict[str, Callable[[Dataset, dict[str, Any]], dict[str, Any]]] = {
    "promote": _promoted,
    "reject": lambda old, new: {
        "rejected": (*old.rejected, new)[-_REJECTED_KEPT:],
        "rejected_in_a_row": old.rejected_in_a_row + 1,
    },
    "fitted": lambda _, new: {"fitted_job": new["job"]},
    "gain": lambda old, new: {"gains": (*old.gains, new)[-_GAINS_KEPT:]},
    "correct": lambda *_: {"cards_corrected": True},
    "forget": _forgot,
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
