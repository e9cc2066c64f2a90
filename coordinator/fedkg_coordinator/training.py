"""A job's model, step by step. A step is one round trip to every member of the cohort."""

import asyncio
from collections.abc import Collection

from fedkg.engine.job import Job, StepRequest, Summed, advance
from fedkg.engine.snapshot import Snapshot
from fedkg.service import logs
from fedkg.task.stage import Step
from fedkg.transport.messages import params_to_wire
from fedkg.transport.options import PIECE_BYTES
from fedkg_coordinator.cohort import CohortManager
from fedkg_coordinator.jobs import JobRecord, Jobs
from fedkg_coordinator.losses import lost_share, must_pause
from fedkg_coordinator.metrics import CoordinatorMetrics
from fedkg_crypto.errors import SecurityError
from fedkg_crypto.secure_sum import RunningSum
from fedkg_proto import fedkg_pb2 as wire


def open_job(jobs: Jobs, record: JobRecord) -> tuple[Job, Snapshot]:
    """The job with its last committed state, or its first."""
    job, snapshot = Job(record.spec, jobs.public(record)), jobs.snapshot(record.number)
    if snapshot.parts:
        return job, snapshot
    earlier = jobs.origin(record.spec, record.start_from).job
    return job, job.start(jobs.as_earlier(earlier) if earlier else None)


class Training:
    def __init__(self, record: JobRecord, jobs: Jobs, metrics: CoordinatorMetrics) -> None:
        self._number, self._hash, self._next = record.number, record.hash, record.next_step
        self._jobs, self._metrics = jobs, metrics
        self._job, self._snapshot = open_job(jobs, record)
        # Silos may fetch the first state, so it must be in the store before the first step.
        jobs.keep_state(record.number, self._snapshot)
        self._sent = self._snapshot.for_silos
        self._restored = record.restored
        self._repeated_losses = 0

    @property
    def next_step(self) -> Step | None:
        steps = self._job.spec.steps
        return steps[self._next] if self._next < len(steps) else None

    def instruction(self, step: Step, members: int) -> wire.Step:
        return self._to_wire(self._job.request(step, self._snapshot, members))

    async def skip(self, step: Step) -> None:
        """Records a step as lost: silos released it, but the coordinator stopped before committing it."""
        # The steps between a backup and its restore were lost before the admin resumed the job.
        pause = "" if self._restored else self._reason_to_pause(step, "the coordinator stopped during a step")
        await self._commit(step, None, pause=pause)

    async def take(self, step: Step, cohort: CohortManager) -> None:
        """Commits the step, whether it was summed or lost."""
        members = cohort.members
        request = self._job.request(step, self._snapshot, len(members))
        words = RunningSum(request.params.size, bits=request.params.bits)
        with self._metrics.phase("collect"):
            missing = await cohort.collect(self._to_wire(request), words, step)
        try:
            if not missing:
                await self._commit(step, Summed(request, words, members), members)
                self._repeated_losses = 0
                return
            why = cohort.reasons(missing)
            self._repeated_losses += any(cohort.is_backing_off(name, step) for name in missing)
        except SecurityError as error:
            why = str(error)
            self._repeated_losses += 1
            cohort.reject_sum()
        logs.warning("step lost", job=self._number, step=step.index, why=why)
        self._jobs.note_attendance(self._number, (), cohort.absences)
        pause = self._reason_to_pause(step, why)
        if not pause and self._repeated_losses > len(members) + 1:
            # A fault that keeps repeating pauses the job early, before the limit on lost budget.
            pause = f"{self._repeated_losses} steps in a row were lost ({why})"
        await self._commit(step, None, pause=pause)

    def _reason_to_pause(self, lost: Step, why: str) -> str:
        spec, since = self._job.spec, self._jobs.resumed_at(self._number)
        share = lost_share(spec, [*self._jobs.lost_steps(self._number, since=since), lost.index])
        if not must_pause(spec, share, lost.index + 1):
            return ""
        return f"it lost {share:.1%} of its budget{' since it was resumed' if since else ''} ({why})"

    def _to_wire(self, request: StepRequest) -> wire.Step:
        return wire.Step(job=self._hash, params=params_to_wire(request.params), model=self._model())

    def _model(self) -> wire.Model:
        before, self._sent = self._sent, self._snapshot.for_silos
        model, room = wire.Model(), PIECE_BYTES
        for name, part in self._sent.parts.items():
            model.parts[name] = part.digest
            if part is not before.parts[name] and len(part.data) <= room:
                model.enclosed.append(part.data)
                room -= len(part.data)
        return model

    async def _commit(
        self, step: Step, summed: Summed | None, members: Collection[str] = (), *, pause: str = ""
    ) -> None:
        with self._metrics.phase("absorb"):
            snapshot, record = await asyncio.to_thread(advance, self._job, step, self._snapshot, summed)
        with self._metrics.phase("commit"):
            self._jobs.commit(self._number, record, snapshot, members, pause=pause)
        self._metrics.stepped(lost=record.lost)
        self._snapshot, self._next = snapshot, step.index + 1
