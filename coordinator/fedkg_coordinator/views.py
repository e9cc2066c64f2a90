"""Jobs and schedules as an admin sees them."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime

from fedkg.engine.job import Job
from fedkg.errors import InputError
from fedkg.reports.run import Run
from fedkg_coordinator.jobs import JobRecord, Jobs, model_guarantee
from fedkg_coordinator.losses import lost_share
from fedkg_coordinator.planner import Planner
from fedkg_coordinator.schedules import Schedule
from fedkg_coordinator.states import JobState
from fedkg_coordinator.submissions import planned_guarantee
from fedkg_proto import fedkg_pb2 as wire


def job_view(jobs: Jobs, job: JobRecord, waits: Iterable[wire.Wait] = ()) -> wire.Job:
    steps = job.spec.steps
    return wire.Job(
        number=job.number,
        task=job.task,
        dataset=job.dataset,
        state=job.state,
        why=_why_queued(jobs, job) if job.state == JobState.QUEUED else job.why,
        stage=steps[job.next_step].stage.name if job.next_step < len(steps) else "",
        steps_done=job.next_step,
        steps_lost=job.lost,
        lost_share=lost_share(job.spec, jobs.lost_steps(job.number)),
        waits=waits,
        steps=len(steps),
        planned=planned_guarantee(job.spec),
        epsilon_spent=job.spent.epsilon,
        model=wire.Guarantee(**model_guarantee(job.spec, job.cost, jobs.ancestors(job)).model_dump()),
        attendance=[
            wire.Attendance(silo=s, steps=n, absence=why) for s, n, why in jobs.attendance(job.number)
        ],
    )


def _why_queued(jobs: Jobs, job: JobRecord) -> str:
    if job.not_before > time.time():
        return f"until {datetime.fromtimestamp(job.not_before, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return "".join(f"behind job {other.number}" for other in jobs.in_states([JobState.RUNNING])[:1])


def schedule_view(planner: Planner, schedule: Schedule) -> wire.Schedule:
    request, public = schedule.request, planner.jobs.blobs.get(schedule.public)
    try:
        budget = planner.forecast(request, public, schedule.timetable, time.time(), schedule.number).summary()
    except InputError as error:
        budget = f"cannot run: {error}"
    return wire.Schedule(
        number=schedule.number,
        task=request.task,
        epsilon=request.epsilon,
        cron=schedule.cron,
        timezone=schedule.timezone,
        next_run=schedule.next_run,
        ends=schedule.ends or 0,
        budget=budget,
    )


def released_run(jobs: Jobs, record: JobRecord) -> Run:
    """Holds only what was released, because the coordinator has nothing else."""
    if not record.next_step:
        raise InputError(f"job {record.number} has not taken a step yet")
    return Run(
        task=record.task,
        method="private",
        context=Job(record.spec, jobs.public(record)).context,
        state=jobs.snapshot(record.number).state,
        history=jobs.history(record.number),
        lost_share=lost_share(record.spec, jobs.lost_steps(record.number)),
        guarantee=model_guarantee(record.spec, record.cost, jobs.ancestors(record)),
        number=record.number,
        finished=record.next_step == len(record.spec.steps),
        date=datetime.fromtimestamp(record.changed, UTC),
        silos=sorted(silo for silo, _, _ in jobs.contributors(record.number)),
    )


def report_of(jobs: Jobs, record: JobRecord) -> bytes:
    from fedkg.reports.page import render

    return render(released_run(jobs, record)).encode()


def csv_of(jobs: Jobs, record: JobRecord) -> bytes:
    return (released_run(jobs, record).answer.to_csv() or "").encode()
