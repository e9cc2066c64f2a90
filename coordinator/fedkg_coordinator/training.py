"""A job's model, step by step. A step is one round trip to every member of the cohort."""

import asyncio
from collections.abc import Collection

from fedkg.engine.job import Job, Summed, advance
from fedkg.engine.snapshot import Snapshot
from fedkg.service import logs
from fedkg.task.stage import Step
from fedkg.transport.messages import params_to_wire
from fedkg.transport.options import PIECE_BYTES
from fedkg_coordinator.cohort import CohortManager
from fedkg_coordinator.jobs import JobRecord, Jobs
from fedkg_coordinator.metrics import CoordinatorMetrics
from fedkg_coordinator.states import JobState
from fedkg_crypto.errors import SecurityError
from fedkg_crypto.secure_sum import RunningSum
from fedkg_proto import fedkg_pb2 as wire


def open_job(jobs: Jobs, record: JobRecord) -> tuple[Job, Snapshot]:
    """The job with its last committed state, or its first."""
    job, snapshot = Job(record.spec, jobs.public(record)), jobs.snapshot(record.number)
    if snapshot.parts:
        return job, snapshot
    earlier = jobs.earlier(record.spec, record.start_from)
    return job, job.start(jobs.snapshot(earlier.number).state if earlier else None)


class Training:
    def __init__(self, record: JobRecord, jobs: Jobs, metrics: CoordinatorMetrics) -> None:
        self._number, self._hash, self._next = record.number, record.hash, record.next_step
        self._jobs, self._metrics = jobs, metrics
        self._job, self._snapshot = open_job(jobs, record)
        # Silos may fetch the first state, so it must be in the store before the first step.
        jobs.keep_state(record.number, self._snapshot)
        self._sent = self._snapshot.for_silos
        self._wasted = 0

    @property
    def next_step(self) -> Step | None:
        steps = self._job.spec.steps
        return steps[self._next] if self._next < len(steps) else None

    async def take(self, step: Step, cohort: CohortManager) -> None:
        """Commits the step, whether it was summed or lost."""
        if cohort.was_released(step):
            await self._commit(step, None)
            return
        members = cohort.members
        request = self._job.request(step, self._snapshot, len(members))
        words = RunningSum(request.params.size, bits=request.params.bits)
        message = wire.Step(job=self._hash, params=params_to_wire(request.params), model=self._model())
        with self._metrics.phase("collect"):
            missing = await cohort.collect(message, words, step)
        try:
            if not missing:
                await self._commit(step, Summed(request, words), members)
                self._wasted = 0
                return
            why = "; ".join(f"{name}: {cohort.absences[name]}" for name in sorted(missing))
            self._wasted += any(cohort.is_backing_off(name, step) for name in missing)
        except SecurityError as error:
            why = str(error)
            self._wasted += 1
            cohort.reject_sum()
        logs.warning("step lost", job=self._number, step=step.index, why=why)
        self._jobs.note_attendance(self._number, (), cohort.absences)
        await self._commit(step, None)
        if self._wasted > len(members) + 1:
            # Every lost step costs budget, so a fault that repeats must not run through the plan.
            self._jobs.move(self._number, JobState.PAUSED, f"{self._wasted} steps in a row were lost ({why})")

    def _model(self) -> wire.Model:
        before, self._sent = self._sent, self._snapshot.for_silos
        model, room = wire.Model(), PIECE_BYTES
        for name, part in self._sent.parts.items():
            model.parts[name] = part.digest
            if part is not before.parts[name] and len(part.data) <= room:
                model.enclosed.append(part.data)
                room -= len(part.data)
        return model

    async def _commit(self, step: Step, summed: Summed | None, members: Collection[str] = ()) -> None:
        with self._metrics.phase("absorb"):
            snapshot, record = await asyncio.to_thread(advance, self._job, step, self._snapshot, summed)
        with self._metrics.phase("commit"):
            self._jobs.commit(self._number, record, snapshot, members)
        self._metrics.stepped(lost=record.lost)
        self._snapshot, self._next = snapshot, step.index + 1
