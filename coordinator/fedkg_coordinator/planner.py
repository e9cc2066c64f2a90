"""Gathers what the silos have stated and what is already planned, to forecast a job's budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedkg.engine.spec import JobRequest
from fedkg.privacy.accounting import cost_of
from fedkg_coordinator.affordability import Allowance, Charge
from fedkg_coordinator.forecast import Forecast
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.mailbox import Mailboxes
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.schedules import Schedule, Schedules
from fedkg_coordinator.states import JobState
from fedkg_coordinator.submissions import Submissions
from fedkg_coordinator.timetable import Timetable


@dataclass(frozen=True)
class Planner:
    jobs: Jobs
    roster: Roster
    mailboxes: Mailboxes
    submissions: Submissions
    schedules: Schedules

    def forecast(
        self,
        request: JobRequest,
        public: bytes,
        timetable: Timetable,
        now: float,
        schedule: int | None = None,
    ) -> Forecast:
        """`schedule` is the number of the stored schedule that this is about, if it is about one."""
        spec = self.submissions.fix(request, public)
        data = spec.task, spec.dataset
        queued, cut_short = (
            [job for job in self.jobs.in_states(states) if (job.task, job.dataset) == data]
            for states in ([JobState.QUEUED], [JobState.CANCELLED, JobState.FAILED])
        )
        scheduled = [
            charge
            for other in self.schedules.all()
            if other.number != schedule
            and (other.request.task, other.request.dataset or other.request.task) == data
            for charge in _charges(other)
        ]
        allowances, unknown = {}, 0
        for silo in self.roster.silos():
            mailbox = self.mailboxes[silo]
            # An accepted job is on the silo's record already.
            planned = [
                Charge.of_job(max(job.not_before, now), job.spec.cost_of(job.spec.steps))
                for job in queued
                if job.hash not in mailbox.status.open_jobs
            ]
            returned = sum(
                job.spec.cost_of(job.spec.steps) - job.cost
                for job in cut_short
                if job.hash in mailbox.status.open_jobs
            )
            stated = [each for each in mailbox.status.datasets if (each.task, each.name) == data]
            if stated and (allowance := Allowance.stated(stated[0], now, [*planned, *scheduled], returned)):
                allowances[silo] = allowance
            elif stated or not mailbox.session:
                unknown += 1
        return Forecast(request, spec, timetable, allowances, unknown)


def _charges(schedule: Schedule) -> Sequence[Charge]:
    cost = cost_of(schedule.request.epsilon, schedule.request.delta)
    return [Charge.of_job(time, cost) for time in schedule.timetable.times]
