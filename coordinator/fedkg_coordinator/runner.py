"""The queue. One job trains at a time, oldest first; a job that must wait lets later ones go ahead.

Calls run one way: the runner calls `Training` and `CohortManager`, and `Training` calls `CohortManager`.
"""

import asyncio
import time
from contextlib import suppress

from fedkg.errors import FedkgError, StateError
from fedkg.service import logs
from fedkg.task.stage import Step
from fedkg_coordinator.cohort import CohortManager
from fedkg_coordinator.jobs import JobRecord, Jobs
from fedkg_coordinator.mailbox import Mailboxes
from fedkg_coordinator.metrics import CoordinatorMetrics
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.sharing import Sharing
from fedkg_coordinator.states import RUNNABLE, JobState
from fedkg_coordinator.submissions import Submissions
from fedkg_coordinator.training import Training

_LOOK_AGAIN_S = 1.0


class Runner:
    def __init__(
        self,
        jobs: Jobs,
        roster: Roster,
        mailboxes: Mailboxes,
        metrics: CoordinatorMetrics,
        submissions: Submissions,
        sharing: Sharing,
    ) -> None:
        self._submissions, self._sharing = submissions, sharing
        self._jobs, self._roster, self._mailboxes, self._metrics = jobs, roster, mailboxes, metrics
        self._cohorts: dict[int, CohortManager] = {}
        self._forming: dict[int, asyncio.Task[None]] = {}
        self._stopping = asyncio.Event()

    def wake(self, steered: int | None = None) -> None:
        """After an admin's change. A job that was `steered` stops waiting for silos."""
        if steered in self._forming:
            self._forming[steered].cancel()
        self._mailboxes.tell_outcomes()
        self._mailboxes.changed.set()

    def stop(self) -> None:
        """`run` returns once the step under way is committed."""
        self._stopping.set()
        self.wake(next(iter(self._forming), None))

    async def run(self) -> None:
        while not self._stopping.is_set():
            self._mailboxes.changed.clear()
            due = [job for job in self._jobs.in_states(RUNNABLE) if job.not_before <= time.time()]
            self._cohorts = {
                job.number: self._cohorts.get(job.number)
                or CohortManager(job, self._roster, self._mailboxes, self._metrics, self._sharing)
                for job in due
            }
            for job in due:
                if self._stopping.is_set() or await self._try(self._jobs.get(job.number)):
                    break
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._mailboxes.changed.wait(), _LOOK_AGAIN_S)

    async def _try(self, job: JobRecord) -> bool:
        """False if the job must wait."""
        cohort = self._cohorts[job.number]
        try:
            if self._revised(job):
                return True
            job.spec.check_versions()
            steps = job.spec.steps
            ready = job.next_step == len(steps) or await self._form(job, cohort, steps[job.next_step])
            # Silos that connected meanwhile may have stated a higher floor on c.
            if self._revised(job):
                return True
            if not ready:
                return False
            await self._train(job, cohort)
        except StateError:
            raise
        except Exception as error:
            logs.exception("a job failed", job=job.number)
            why = (
                str(error)
                if isinstance(error, FedkgError)
                else "an internal error; see the coordinator's log"
            )
            self._jobs.move(job.number, JobState.FAILED, why)
        finally:
            cohort.dissolve()
            self._metrics.show_cohort(())
        self._mailboxes.tell_outcomes()
        return True

    def _revised(self, job: JobRecord) -> bool:
        """A revised job starts again with a new cohort, once silos have freed what they reserved for it."""
        if revised := self._submissions.revise(self._jobs.get(job.number)):
            del self._cohorts[job.number]
            self._mailboxes.tell_outcomes()
        return revised

    async def _train(self, job: JobRecord, cohort: CohortManager) -> None:
        """Returns when the job has ended, must wait, or was paused, all at a step's boundary."""
        training = await asyncio.to_thread(Training, job, self._jobs, self._metrics)
        while step := training.next_step:
            if not self._may_run(job) or (cohort.is_stale(step) and not await self._form(job, cohort, step)):
                return
            await training.take(step, cohort)
        if self._jobs.get(job.number).lost == len(job.spec.steps):
            self._jobs.move(job.number, JobState.FAILED, "every step was lost")
        else:
            self._jobs.move(job.number, JobState.FINISHED)

    def _may_run(self, job: JobRecord) -> bool:
        return not self._stopping.is_set() and self._jobs.get(job.number).state in RUNNABLE

    async def _form(self, job: JobRecord, cohort: CohortManager, step: Step) -> bool:
        """Whether the job now runs."""
        if not self._may_run(job):
            return False
        before = cohort.members
        self._forming[job.number] = forming = asyncio.create_task(cohort.form(step))
        try:
            with self._metrics.phase("muster"):
                while not (await asyncio.wait([forming], timeout=_LOOK_AGAIN_S))[0]:
                    if awaited := self._mailboxes.silent():
                        why = f"until the deadline, for {', '.join(awaited)}"
                        self._jobs.move(job.number, JobState.WAITING, why)
        finally:
            self._forming.pop(job.number).cancel()
        if forming.cancelled():
            return False
        forming.result()
        self._jobs.note_attendance(
            job.number, cohort.members if cohort.members != before else (), cohort.absences
        )
        self._metrics.show_cohort(cohort.members)
        if cohort.members:
            return self._jobs.move(job.number, JobState.RUNNING)
        reasons = [f"{name}: {why}" for name, why in sorted(cohort.absences.items())]
        why = f"for {job.spec.least_cohort} silos ({'; '.join(reasons) or 'too few have joined'})"
        self._jobs.move(job.number, JobState.WAITING, why)
        return False
