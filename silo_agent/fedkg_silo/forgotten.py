"""The silo's one list of forgotten users and series, as keyed hashes of their ids.

An id that is forgotten in one data set is forgotten in every one that may hold the same kind of unit,
including those that are registered later.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict

from fedkg.storage.journal import Journal
from fedkg_silo.id_space import IdSpace
from fedkg_silo.ledger import RELEASE
from fedkg_silo.registry import Dataset, Registry


class Forgotten:
    def __init__(
        self,
        journal: Journal,
        registry: Registry,
        unit_hash: Callable[[str], str],
        id_space: Callable[[Dataset], IdSpace],
    ) -> None:
        self._journal, self._registry = journal, registry
        self._unit_hash, self._id_space = unit_hash, id_space
        self._seen = 0
        self._registered: dict[str, IdSpace] = {}
        self._listed: dict[IdSpace, set[str]] = defaultdict(set)
        self._unions: dict[IdSpace, frozenset[str]] = {}

    def hashes(self, dataset: Dataset) -> frozenset[str]:
        """Includes what other processes have forgotten. It is the same object until the list changes."""
        space = self._id_space(dataset)
        with self._journal.database.lock:
            self._catch_up()
            if space not in self._unions:
                lists = (units for source, units in self._listed.items() if source.overlaps(space))
                self._unions[space] = frozenset().union(*lists)
            return self._unions[space]

    def contains(self, dataset: Dataset, unit: str) -> bool:
        hashes = self.hashes(dataset)
        return bool(hashes) and self._unit_hash(unit) in hashes

    def add(self, dataset: Dataset, units: Iterable[str]) -> list[str]:
        """Gives the data sets whose models may know these units: none, if all were forgotten already."""
        source = self._id_space(dataset)
        with self._journal.database.transaction():
            if not (new := sorted(set(map(self._unit_hash, units)) - self.hashes(dataset))):
                return []
            registered = self._registry.now().datasets.values()
            names = [each.name for each in registered if source.overlaps(self._id_space(each))]
            for name in names:
                self._journal.append("forget", dataset=name, units=new, ids=asdict(source))
        return names

    def _catch_up(self) -> None:
        head = self._journal.head().number
        for entry in self._journal.entries(after=self._seen, skip=RELEASE):
            if entry.event == "register":
                fields = entry.fields
                name = fields["dataset"]
                self._registered[name] = IdSpace.of(name, fields["task"], fields["options"])
            elif entry.event == "forget":
                fields = entry.fields
                # Format 1 named only the data set.
                source = IdSpace(**fields["ids"]) if "ids" in fields else self._registered[fields["dataset"]]
                self._listed[source].update(fields["units"])
                self._unions.clear()
        self._seen = head
