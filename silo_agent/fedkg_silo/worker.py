"""Checks the data and refits personal models beside the agent, so that no step waits for either.

Whatever fails here depends on the data, so the coordinator must not see it, not even as an outage.
"""

import threading
import time

from fedkg.service import logs
from fedkg_silo import erasure, personal
from fedkg_silo.home import Home
from fedkg_silo.intake import DataFault, Intake, stamp_of
from fedkg_silo.pacing import Backoff, Debounce, refit_backoff
from fedkg_silo.registry import Dataset
from fedkg_silo.shared_model import SharedModel, stored_job
from fedkg_silo.upgrade import correct_cards

_POLL_INTERVAL_S = 1.0
_MAX_SHARE_CHECKING = 0.02
"""Of the time, since a large file may be appended to all day."""


class Worker:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._changed = threading.Condition()
        self._waiting: dict[str, SharedModel] = {}
        self._upkeep: dict[str, _Upkeep] = {}
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="personal track", daemon=True)
        self.failures = 0

    def start(self) -> None:
        """Also takes up what a crash or an upgrade left undone."""
        for name in self._home.registry.now().datasets:
            correct_cards(self._home, name)
        self._thread.start()

    def stop(self) -> None:
        """Waits for the work in hand."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def refit(self, shared: SharedModel) -> None:
        """A newer shared model takes the place of one that is still waiting."""
        with self._changed:
            self._waiting[shared.job.spec.dataset] = shared
            self._changed.notify()

    def _work(self) -> None:
        with erasure.taking_up_refits(self._home):
            while not self._stopping:
                with self._changed:
                    waiting, self._waiting = self._waiting, {}
                for name, dataset in self._home.registry.now().datasets.items():
                    self._tend(dataset, waiting.get(name))
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting or self._stopping, _POLL_INTERVAL_S)

    def _tend(self, dataset: Dataset, shared: SharedModel | None) -> None:
        name = dataset.name
        upkeep = self._upkeep.setdefault(name, _Upkeep(self._home, dataset))
        try:
            upkeep.run(dataset, shared)
        except DataFault as fault:
            logs.warning("rejected the data", dataset=name, cause=str(fault))
        except MemoryError:
            self.failures += 1
            logs.exception("memory ran out, so reading or refitting failed", dataset=name)
        except Exception:
            self.failures += 1
            logs.exception("refitting the personal model failed", dataset=name)


class _Upkeep:
    """What is due for one data set."""

    def __init__(self, home: Home, dataset: Dataset) -> None:
        self._home, self._backoff = home, refit_backoff()
        self._erasures, self._file = Debounce(len(dataset.forgotten)), Debounce(stamp_of(dataset))
        self._read: str | None = None
        """The stamp of the file that was last read."""
        self._next_check = 0.0
        self._outage = Backoff(5, 600)

    def run(self, dataset: Dataset, shared: SharedModel | None) -> None:
        home, name, stamp = self._home, dataset.name, stamp_of(dataset)
        # A file that has just changed may be half written.
        file_settled = self._file.is_settled(stamp)
        settled = self._erasures.is_settled(len(dataset.forgotten)) and file_settled
        if shared and not shared.final:
            self._read = stamp
            personal.refit(home, shared)
        elif shared or (settled and self._backoff.allows(stamp)):
            self._catch_up(name, stamp)
        if file_settled and stamp != self._read and time.monotonic() >= self._next_check:
            self._read, began = stamp, time.thread_time()
            Intake(home, name).check()
            self._next_check = time.monotonic() + (time.thread_time() - began) / _MAX_SHARE_CHECKING
        elif dataset.is_query:
            self._check_after_fault(Intake(home, name), stamp)

    def _check_after_fault(self, intake: Intake, stamp: str) -> None:
        """A database gives no sign that it is back, so it is asked until it answers."""
        if not intake.status().fault:
            self._outage.succeeded()
        elif self._outage.allows(stamp):
            self._outage.failed()
            intake.check()

    def _catch_up(self, name: str, stamp: str) -> None:
        try:
            if stored_job(self._home, name) and personal.is_behind(self._home, name):
                self._read = stamp
                personal.catch_up(self._home, name)
        except Exception:
            self._backoff.failed()
            raise
        self._backoff.succeeded()
