"""A data set's personal models. A version's weights never change once they are written."""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from fedkg.errors import InputError
from fedkg.storage.files import locked
from fedkg.task.card import ModelCard, read_card
from fedkg.task.model import Comparison, Model
from fedkg_silo.home import Home
from fedkg_silo.registry import Dataset

_KEPT = 10


class Versions:
    def __init__(self, home: Home, dataset: str) -> None:
        self._home, self._name = home, dataset
        self._folder = home.dataset_folder(dataset) / "models"

    @property
    def dataset(self) -> Dataset:
        return self._home.registry.now().even_if_removed(self._name)

    def changing(self) -> AbstractContextManager[None]:
        """The agent's worker and the operator's commands take turns."""
        return locked(self._folder.with_suffix(".lock"))

    def path(self, version: int) -> Path:
        return self._folder / str(version)

    def usable(self) -> list[int]:
        dataset = self.dataset
        made = range(dataset.oldest_clean_version, dataset.newest_version + 1)
        return sorted(int(path.name) for path in self._folder.glob("[0-9]*") if int(path.name) in made)

    def in_use(self) -> Path | None:
        dataset = self.dataset
        return self.path(dataset.version) if dataset.version >= dataset.oldest_clean_version else None

    def cards(self) -> dict[int, ModelCard]:
        return {version: read_card(self.path(version)) for version in self.usable()}

    def know_forgotten_units(self) -> bool:
        """Whether an erasure waits for a refit, or a crash came between the refit and pruning."""
        dataset = self.dataset
        kept = (int(path.name) for path in self._folder.glob("[0-9]*"))
        return bool(dataset.pending_erasures) or any(each < dataset.oldest_clean_version for each in kept)

    def promote(self, model: Model, *, forgotten: int) -> int:
        """`forgotten` is how many units had been forgotten when the model's data was read."""
        version = self.dataset.newest_version + 1
        model.save(self.path(version))
        self._home.journal.append("promote", dataset=self._name, version=version, forgotten=forgotten)
        self.prune()
        return version

    def reject(self, comparison: Comparison) -> None:
        in_use = self.dataset.version
        self._home.journal.append("reject", dataset=self._name, in_use=in_use, **comparison.scores())

    def roll_back(self, version: int | None) -> int:
        with self.changing():
            usable, current = self.usable(), self.dataset.version
            version = version or max((v for v in usable if v < current), default=None)
            if version not in usable:
                raise InputError(
                    f"there is no such version; those kept are: {', '.join(map(str, usable)) or 'none'}"
                )
            self._home.journal.append("promote", dataset=self._name, version=version)
        return version

    def prune(self) -> None:
        """Removes old versions, those that an erasure has replaced, and drafts left by a crash."""
        kept = {*map(self.path, self.usable()[-_KEPT:]), self.in_use()}
        for path in set(self._folder.glob("*")) - kept:
            shutil.rmtree(path)
