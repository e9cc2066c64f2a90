"""Refits personal models beside the agent, so that no step waits for one."""

import threading
from typing import Any

from fedkg.service import logs
from fedkg_silo import datasets, personal
from fedkg_silo.home import Home
from fedkg_silo.shared_model import SharedModel, stored_job
from fedkg_silo.upgrade import correct_cards
from fedkg_silo.versions import Versions


class Worker:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._changed = threading.Condition()
        self._waiting: dict[str, tuple[SharedModel, Any]] = {}
        self.failures = 0

    def start(self) -> None:
        """Also takes up what a crash or an upgrade left undone."""
        for name, dataset in self._home.registry.now().datasets.items():
            correct_cards(self._home, name)
            job = stored_job(self._home, name)
            if job and (job.hex() != dataset.fitted_job or not Versions(self._home, name).in_use()):
                self.refit(name, SharedModel.stored(self._home, name), None)
        threading.Thread(target=self._work, name="personal track", daemon=True).start()

    def refit(self, dataset: str, shared: SharedModel, table: Any | None) -> None:
        """A newer shared model takes the place of one that is still waiting."""
        with self._changed:
            self._waiting[dataset] = shared, table
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            self._refit_next()

    def _refit_next(self) -> None:
        with self._changed:
            name, (shared, table) = self._waiting.popitem()
        try:
            if table is None:
                table = datasets.read(self._home, self._home.registry.now().dataset(name), strict=False)
            version = personal.refit(self._home, shared, table)
            logs.info(
                "promoted a model" if version else "kept the model in use", dataset=name, version=version
            )
        except Exception:
            # A failure here depends on the data, so the coordinator must not see it as an outage.
            self.failures += 1
            logs.exception("refitting the personal model failed", dataset=name)
