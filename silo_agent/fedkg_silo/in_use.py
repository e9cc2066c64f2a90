"""What a server answers from: the model in use and the accepted data, less every forgotten unit."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from fedkg.service import logs
from fedkg.serving.source import Loaded, Unavailable
from fedkg.task.registry import get_task, read_model
from fedkg_silo import erasure
from fedkg_silo.home import Home
from fedkg_silo.intake import DataFault, Intake, stamp_of
from fedkg_silo.pacing import Backoff, Debounce, refit_backoff
from fedkg_silo.registry import Dataset
from fedkg_silo.suppression import Suppressed
from fedkg_silo.versions import Versions

_POLL_INTERVAL_S = 0.5
_NO_DATA = "the silo's own histories are unavailable because its file was rejected; see the server's log"


class InUse:
    """A request takes one whole model and table. Either is swapped only when the new one is ready."""

    def __init__(self, home: Home, dataset: str) -> None:
        self._home, self._name = home, dataset
        self._versions, self._intake = Versions(home, dataset), Intake(home, dataset)
        self._task = get_task(self._versions.dataset.task)
        self._lock = threading.Lock()
        self._version, self._stamp = 0, ""
        self._model: Suppressed | None = None
        self._table: Any | None = None
        self._table_erasures = 0
        """How many units were forgotten when they were last taken out of the table."""
        self._retries = {"model": Backoff(1, 60), "data": Backoff(5, 600)}
        self.failing: set[str] = set()
        """Which of "model" and "data" could not be swapped in."""
        self.look()

    def get(self) -> Loaded:
        with self._lock:
            if self._model is None or not self._dataset().version:
                raise Unavailable("there is no model yet, or the data set was removed")
            model = self._model.current()
            assert model.erasures
            if self._table is None:
                return Loaded(self._version, model, None, Unavailable(_NO_DATA))
            if model.erasures.count != self._table_erasures:
                self._table = self._task.without(self._table, model.erasures.contains)
                self._table_erasures = model.erasures.count
            return Loaded(self._version, model, self._table)

    def look(self) -> None:
        dataset = self._dataset()
        if not self._is_registered():
            with self._lock:
                self._version, self._stamp, self._model, self._table = 0, "", None, None
            self.failing.clear()
            return
        has_model = dataset.version >= dataset.oldest_clean_version
        stamp, accepted = stamp_of(dataset), self._intake.status().stamp
        # The data first, since a new model may read new columns.
        outdated = has_model and (self._table is None or accepted != self._stamp)
        self._swap("data", outdated, (stamp, accepted), self._swap_data)
        outdated = has_model and dataset.version != self._version
        self._swap("model", outdated, dataset.version, lambda: self._swap_model(dataset.version))

    def follow(self) -> None:
        while True:
            time.sleep(_POLL_INTERVAL_S)
            try:
                self.look()
            except Exception:
                self.failing.add("model")
                logs.exception("cannot read the silo's state, so the last model goes on serving")
                time.sleep(10)

    def refit_after_erasures(self) -> None:
        """For as long as no agent runs, which would do it."""
        with erasure.taking_up_refits(self._home, self._name):
            self._refit_when_due()

    def _refit_when_due(self) -> None:
        erasures, backoff = Debounce(len(self._dataset().forgotten)), refit_backoff()
        command = [sys.executable, "-P", "-m", "fedkg_silo.catch_up", str(self._home.folder), self._name]
        while True:
            time.sleep(_POLL_INTERVAL_S)
            dataset = self._dataset()
            due = erasures.is_settled(len(dataset.forgotten)) and backoff.allows(stamp_of(dataset))
            if due and self._versions.know_forgotten_units() and not erasure.agent_refits(self._home):
                code = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
                if code < 0:
                    logs.warning("the refit was killed, perhaps for want of memory", signal=-code)
                (backoff.failed if code else backoff.succeeded)()

    def _dataset(self) -> Dataset:
        return self._home.registry.now().even_if_removed(self._name)

    def _is_registered(self) -> bool:
        return self._name in self._home.registry.now().datasets

    def _swap(self, part: str, outdated: bool, inputs: object, swap: Callable[[], None]) -> None:
        retry = self._retries[part]
        if outdated and not retry.allows(inputs):
            return
        try:
            if outdated:
                swap()
        except DataFault as fault:
            logs.warning("rejected the data", dataset=self._name, cause=str(fault))
        except MemoryError:
            logs.warning(f"memory ran out while loading the new {part}; trying again later")
        except Exception:
            logs.exception(f"cannot load the new {part}; trying again later")
        else:
            self.failing.discard(part)
            retry.succeeded()
            return
        self.failing.add(part)
        retry.failed()

    def _swap_data(self) -> None:
        erased = len(self._home.forgotten.hashes(self._dataset()))
        table, stamp = self._intake.accept(following=True)
        with self._lock:
            self._table, self._stamp, self._table_erasures = table, stamp, erased
        logs.info("serving new data", dataset=self._name)

    def _swap_model(self, version: int) -> None:
        model = Suppressed(self._home, self._name, version, read_model(self._versions.path(version)))
        model.current()
        with self._lock:
            self._version, self._model = version, model
        logs.info("serving", dataset=self._name, version=version)
