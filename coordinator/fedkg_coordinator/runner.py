"""The queue. One job trains at a time, oldest first; a job that must wait lets later ones go ahead."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from fedkg.errors import FedkgError, StateError
from fedkg.service import logs
from fedkg_coordinator.jobs import JobRecord, Jobs
from fedkg_coordinator.links import Links
from fedkg_coordinator.metrics import Meters
from fedkg_coordinator.muster import Muster
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.states import RUNNABLE, State
from fedkg_coordinator.training import Training

_LOOK_AGAIN_S = 1.0


class Runner:
    def __init__(self, jobs: Jobs, roster: Roster, links: Links, meters: Meters) -> None:
        self._jobs, self._roster, self._links, self._meters = jobs, roster, links, meters
        self._musters: dict[int, Muster] = {}
        self._forming: dict[int, asyncio.Task[None]] = {}
        self._stopping = asyncio.Event()

    def wake(self, steered: int | None = None) -> None:
        """After an admin's change. A job that was `steered` stops waiting for silos."""
        if steered in self._forming:
            self._forming[steered].cancel()
        self._links.tell_outcomes()
        self._links.changed.set()

    def stop(self) -> None:
        """`run` returns once the step under way is committed."""
        self._stopping.set()
        self.wake(next(iter(self._forming), None))

    async def run(self) -> None:
        while not self._stopping.is_set():
            self._links.changed.clear()
            due = [job for job in self._jobs.in_states(RUNNABLE) if job.not_before <= time.time()]
            self._musters = {
                job.number: self._musters.get(job.number) or Muster(job, self._roster, self._links)
                for job in due
            }
            for job in due:
                if self._stopping.is_set() or await self._try(self._jobs.get(job.number)):
                    break
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._links.changed.wait(), _LOOK_AGAIN_S)

    async def _try(self, job: JobRecord) -> bool:
        """False if the job must wait."""
        muster = self._musters[job.number]
        try:
            job.spec.check_versions()
            if job.next_step < len(job.spec.steps) and not await self._form(job, job.next_step):
                return False
            training = await asyncio.to_thread(Training, job, self._jobs, self._links, self._meters, muster)
            await training.run(partial(self._form, job), self._stopping)
        except StateError:
            raise
        except Exception as error:
            logs.exception("a job failed", job=job.number)
            why = (
                str(error)
                if isinstance(error, FedkgError)
                else "an internal error; see the coordinator's log"
            )
            self._jobs.move(job.number, State.FAILED, why)
        finally:
            muster.cohort = {}
            self._meters.show_cohort(())
        self._links.tell_outcomes()
        return True

    async def _form(self, job: JobRecord, step: int) -> bool:
        muster = self._musters[job.number]
        before, state = muster.cohort, self._jobs.get(job.number).state
        if state not in RUNNABLE:
            return False
        self._forming[job.number] = forming = asyncio.create_task(muster.form(step))
        try:
            with self._meters.phase("muster"):
                while not (await asyncio.wait([forming], timeout=_LOOK_AGAIN_S))[0]:
                    if awaited := self._links.silent():
                        self._jobs.move(
                            job.number, State.WAITING, f"until the deadline, for {', '.join(awaited)}"
                        )
        finally:
            self._forming.pop(job.number).cancel()
        if forming.cancelled():
            return False
        forming.result()
        self._jobs.note_attendance(
            job.number, muster.cohort if muster.cohort != before else (), muster.absences
        )
        self._meters.show_cohort(muster.cohort)
        if muster.cohort:
            return self._jobs.move(job.number, State.RUNNING)
        reasons = [f"{name}: {why}" for name, why in sorted(muster.absences.items())]
        why = f"for {job.spec.least_cohort} silos ({'; '.join(reasons) or 'too few have joined'})"
        self._jobs.move(job.number, State.WAITING, why)
        return False
