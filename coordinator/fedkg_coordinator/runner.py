"""The queue. One job trains at a time, oldest first; a job that must wait lets later ones go ahead.

Calls run one way: the runner calls `Training` and `CohortManager`, and `Training` calls `CohortManager`.
"""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress

from fedkg.errors import FedkgError, StateError
from fedkg.service import logs
from fedkg.task.stage import Step
from fedkg.transport.options import STOP_GRACE_S
from fedkg_coordinator.cohort import CohortManager
from fedkg_coordinator.jobs import JobRecord, Jobs
from fedkg_coordinator.mailbox import TICK_S, Mailboxes
from fedkg_coordinator.metrics import CoordinatorMetrics
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.sharing import Sharing
from fedkg_coordinator.states import RUNNABLE, UNENDED, JobState
from fedkg_coordinator.submissions import Submissions
from fedkg_coordinator.training import Training
from fedkg_proto import fedkg_pb2 as wire

_POLL_INTERVAL_S = 1.0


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
        self._current: int | None = None
        self._cancellable_wait: asyncio.Task[None] | None = None
        """A wait for silos that can be cancelled without losing a step."""
        self._stopping = asyncio.Event()

    def wake(self, steered: int | None = None) -> None:
        """After an admin's change. `steered` is the job that it changed, which stops waiting for silos."""
        if self._cancellable_wait and steered == self._current:
            self._cancellable_wait.cancel()
        self._mailboxes.tell_outcomes()
        self._mailboxes.changed.set()

    def stop(self) -> None:
        """`run` returns once the step under way is committed."""
        self._stopping.set()
        self.wake(self._current)

    def waits(self, number: int) -> list[wire.Wait]:
        """The silos for which this job has been waiting a while."""
        return self._mailboxes.waits() if number == self._current else []

    async def run(self) -> None:
        while not self._stopping.is_set():
            self._mailboxes.changed.clear()
            unended = {job.number for job in self._jobs.in_states(UNENDED)}
            self._cohorts = {number: each for number, each in self._cohorts.items() if number in unended}
            for job in self._due():
                if self._stopping.is_set() or await self._try(self._jobs.get(job.number)):
                    break
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._mailboxes.changed.wait(), _POLL_INTERVAL_S)

    def _due(self) -> list[JobRecord]:
        return [job for job in self._jobs.in_states(RUNNABLE) if job.not_before <= time.time()]

    async def _try(self, job: JobRecord) -> bool:
        """False if the job must wait."""
        if job.number not in self._cohorts:
            former = [silo for silo, steps, _ in self._jobs.attendance(job.number) if steps]
            self._cohorts[job.number] = CohortManager(
                job, self._roster, self._mailboxes, self._metrics, self._sharing, former
            )
        self._current, cohort = job.number, self._cohorts[job.number]
        if job.state == JobState.QUEUED:
            cohort.start_afresh()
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
            self._current = None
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
        just_formed = True
        while step := training.next_step:
            if not self._may_run(job):
                return
            if cohort.was_released(step):
                await training.skip(step)
                continue
            if not just_formed and cohort.is_stale(step):
                if not (just_formed := await self._form(job, cohort, step)):
                    return
                continue
            just_formed = False
            if not cohort.must_prepare(step) or await self._prepare(job, cohort, training, step):
                await self._take(job, cohort, training, step)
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
        with self._metrics.phase("muster"):
            if not await self._unless_interrupted(job, cohort.form(step)):
                return False
        self._jobs.note_attendance(
            job.number, cohort.members if cohort.members != before else (), cohort.absences
        )
        self._metrics.show_cohort(cohort.members)
        if cohort.members:
            return self._jobs.move(job.number, JobState.RUNNING)
        if not self._pause_if_blocked(job, cohort):
            reasons = cohort.reasons(cohort.absences) or "too few have joined"
            self._jobs.move(job.number, JobState.WAITING, f"for {job.spec.least_cohort} silos ({reasons})")
        return False

    async def _prepare(self, job: JobRecord, cohort: CohortManager, training: Training, step: Step) -> bool:
        """Whether every member is ready to release."""
        preparing = cohort.prepare(training.instruction(step, len(cohort.members)), step)
        with self._metrics.phase("prepare"):
            if not await self._unless_interrupted(job, preparing):
                cohort.dissolve()
        if cohort.members:
            return self._jobs.move(job.number, JobState.RUNNING)
        self._jobs.note_attendance(job.number, (), cohort.absences)
        self._pause_if_blocked(job, cohort)
        return False

    def _pause_if_blocked(self, job: JobRecord, cohort: CohortManager) -> bool:
        if cohort.blockers:
            self._jobs.pause_itself(job.number, f"it cannot go on ({cohort.reasons(cohort.blockers)})")
        return bool(cohort.blockers)

    async def _unless_interrupted(self, job: JobRecord, wait: Coroutine[None, None, None]) -> bool:
        """False if an admin or a signal cut the wait short."""
        self._cancellable_wait = task = asyncio.create_task(wait)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_INTERVAL_S))[0]:
                if awaited := self._mailboxes.silent():
                    why = f"until the deadline, for {', '.join(awaited)}"
                    self._jobs.move(job.number, JobState.WAITING, why)
        finally:
            self._cancellable_wait = None
            task.cancel()
        if task.cancelled():
            return False
        task.result()
        return not self._stopping.is_set()

    async def _take(self, job: JobRecord, cohort: CohortManager, training: Training, step: Step) -> None:
        """Runs one step. Aborting it wastes its budget, so an abort waits for a grace period."""
        task, pending_abort_s = asyncio.create_task(training.take(step, cohort)), 0.0
        try:
            while not (await asyncio.wait([task], timeout=TICK_S))[0]:
                pending_abort_s = pending_abort_s + TICK_S if self._should_abort_step(job) else 0
                if pending_abort_s >= STOP_GRACE_S:
                    cohort.give_up_step()
        finally:
            task.cancel()
        task.result()

    def _should_abort_step(self, job: JobRecord) -> bool:
        state = self._jobs.get(job.number).state
        holds_up_another = state == JobState.PAUSED and bool(self._due())
        return self._stopping.is_set() or state == JobState.CANCELLED or holds_up_another
