"""Takes one job through its steps. A step is one round trip to every member of the cohort."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from fedkg.engine.job import Job, Summed, advance
from fedkg.engine.plan import Step
from fedkg.engine.snapshot import Snapshot
from fedkg.errors import InputError
from fedkg.service import logs
from fedkg.transport.messages import params_to_wire
from fedkg.transport.options import PIECE_BYTES
from fedkg.transport.pieces import data_of
from fedkg_coordinator.jobs import JobRecord, Jobs
from fedkg_coordinator.links import Absence, Links
from fedkg_coordinator.metrics import Meters
from fedkg_coordinator.muster import Muster
from fedkg_coordinator.states import RUNNABLE, State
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
    def __init__(self, record: JobRecord, jobs: Jobs, links: Links, meters: Meters, muster: Muster) -> None:
        self._number, self._hash, self._next = record.number, record.hash, record.next_step
        self._jobs, self._links, self._meters, self._muster = jobs, links, meters, muster
        self._job, self._snapshot = open_job(jobs, record)
        # Silos may fetch the first state, so it must be in the store before the first step.
        jobs.keep_state(record.number, self._snapshot)
        self._sent = self._snapshot.for_silos
        self._wasted = 0

    async def run(self, form_cohort: Callable[[int], Awaitable[bool]], stopping: asyncio.Event) -> None:
        """Returns when the job has ended, must wait, or was paused, all at a step's boundary."""
        steps = self._job.spec.steps
        while self._next < len(steps):
            if stopping.is_set() or self._jobs.get(self._number).state not in RUNNABLE:
                return
            step = steps[self._next]
            if self._muster.is_stale(step.index, between_rounds=step.position == 0) and not await form_cohort(
                step.index
            ):
                return
            # A silo has released this step before, to a coordinator that did not live to commit it.
            await (self._conclude(step, None) if step.index < self._muster.highest_step else self._take(step))
        if self._jobs.get(self._number).lost == len(steps):
            self._jobs.move(self._number, State.FAILED, "every step was lost")
        else:
            self._jobs.move(self._number, State.FINISHED)

    async def _take(self, step: Step) -> None:
        cohort = self._muster.cohort
        request = self._job.request(step, self._snapshot, len(cohort))
        words = RunningSum(request.params.size, bits=request.params.bits)
        instruction = wire.Instruction(
            step=wire.Step(job=self._hash, params=params_to_wire(request.params), model=self._model())
        )
        with self._meters.phase("collect"):
            answered = await self._muster.from_each(
                cohort, partial(self._collect, instruction, words), step.index
            )
        missing = cohort.keys() - answered.keys()
        try:
            if not missing:
                await self._conclude(step, Summed(request, words))
                self._wasted = 0
                return
            why = "; ".join(f"{name}: {self._muster.absences[name]}" for name in sorted(missing))
            self._wasted += any(self._muster.is_benched(name, step.index) for name in missing)
        except SecurityError as error:
            why = str(error)
            self._wasted += 1
            self._muster.suspect_next()
        logs.warning("step lost", job=self._number, step=step.index, why=why)
        self._jobs.note_attendance(self._number, (), self._muster.absences)
        self._muster.cohort = {}
        await self._conclude(step, None)
        if self._wasted > len(cohort) + 1:
            # Every lost step costs budget, so a fault that repeats must not run through the plan.
            self._jobs.move(self._number, State.PAUSED, f"{self._wasted} steps in a row were lost ({why})")

    def _model(self) -> wire.Model:
        before, self._sent = self._sent, self._snapshot.for_silos
        model, room = wire.Model(), PIECE_BYTES
        for name, part in self._sent.parts.items():
            model.parts[name] = part.digest
            if part is not before.parts[name] and len(part.data) <= room:
                model.enclosed.append(part.data)
                room -= len(part.data)
        return model

    async def _collect(
        self, instruction: wire.Instruction, words: RunningSum, name: str, deadline: float
    ) -> None:
        began, offset = time.monotonic(), 0
        while offset < words.release_bytes:
            piece = (await self._links[name].ask(instruction, "release", deadline)).release
            try:
                data = data_of(piece, offset=offset, whole_length=words.release_bytes)
            except InputError as error:
                raise Absence(f"it sent a malformed release: {error}", at_fault=True) from None
            words.add(data, offset)
            offset += len(data)
            instruction = wire.Instruction(more=wire.More(offset=offset))
        self._meters.released(name, offset, time.monotonic() - began)

    async def _conclude(self, step: Step, summed: Summed | None) -> None:
        with self._meters.phase("absorb"):
            snapshot, record = await asyncio.to_thread(advance, self._job, step, self._snapshot, summed)
        with self._meters.phase("commit"):
            self._jobs.commit(self._number, record, snapshot, self._muster.cohort if summed else ())
        self._meters.stepped(lost=record.lost)
        self._snapshot, self._next = snapshot, step.index + 1
