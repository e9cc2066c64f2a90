"""Keeps forgotten units out of a model's answers, from the moment that they are listed."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedkg.task.model import Erasures, Model

if TYPE_CHECKING:
    from fedkg_silo.home import Home


class Suppressed:
    """One version of a data set's model, kept up with the list of forgotten units. Threads may share it."""

    def __init__(self, home: "Home", dataset: str, version: int, model: Model) -> None:
        self._home, self._name, self._version = home, dataset, version
        self._model, self._lock = model, threading.Lock()
        self._listed: int | None = None

    def current(self) -> Model:
        """The same object until more units are forgotten."""
        with self._lock:
            dataset = self._home.registry.now().even_if_removed(self._name)
            if len(dataset.forgotten) != self._listed:
                hashes = self._home.forgotten.hashes(dataset)

                def contains(unit: str) -> bool:
                    return bool(hashes) and self._home.unit_hash(unit) in hashes

                stale = dataset.pending_erasures or self._version < dataset.oldest_clean_version
                erasures = Erasures(
                    contains=contains,
                    count=len(hashes),
                    columns=dataset.options.get("columns", {}),
                    current=self.current,
                )
                model = self._model.without(contains) if stale else self._model
                self._model, self._listed = replace(model, erasures=erasures), len(dataset.forgotten)
            return self._model


def guard(folder: Path, model: Model) -> Model:
    """`fedkg.load` calls this, through the entry-point group `fedkg.model_guards`."""
    folder = folder.resolve()
    if not (folder.match("datasets/*/models/*") and folder.name.isdecimal()):
        return model
    from fedkg_silo.home import Home  # Slow to import, and most models are not in a silo.

    if not Home.is_at(folder.parents[3]):
        return model
    return Suppressed(Home(folder.parents[3]), folder.parents[1].name, int(folder.name), model).current()
