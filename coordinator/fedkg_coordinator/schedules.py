"""Jobs that repeat. Runs missed while the coordinator was down become one run when it is back.

A run is skipped while the schedule's last job has not ended, so that runs never pile up. A schedule with a
span is removed once its last run is due.
"""

import time
from dataclasses import dataclass
from datetime import datetime

from fedkg.engine.spec import JobRequest
from fedkg.errors import InputError
from fedkg.service import logs
from fedkg.service.names import checked_zone
from fedkg_coordinator.home import Home
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.states import UNENDED
from fedkg_coordinator.submissions import Submissions
from fedkg_coordinator.timetable import Timetable, first_run
from fedkg_crypto.hashing import sha256


@dataclass(frozen=True)
class Schedule:
    number: int
    request_text: str
    public: bytes
    cron: str
    timezone: str
    next_run: float
    ends: float | None
    """No run is due after this time."""

    @property
    def request(self) -> JobRequest:
        return JobRequest.parse(self.request_text)

    @property
    def timetable(self) -> Timetable:
        """The runs that are still to come."""
        return Timetable.repeating(self.cron, self.timezone, self.next_run - 1, self.ends)


class Schedules:
    def __init__(self, home: Home, jobs: Jobs, submissions: Submissions) -> None:
        self._home, self._db, self._jobs, self._submissions = home, home.database, jobs, submissions

    def all(self) -> list[Schedule]:
        return [Schedule(*row) for row in self._db.run("SELECT * FROM schedules ORDER BY number")]

    def add(
        self,
        request: JobRequest,
        public: bytes,
        cron: str,
        timezone: str,
        *,
        ends: float | None = None,
        by: str,
    ) -> int:
        with self._db.transaction():
            self._jobs.blobs.put(sha256(public), public)
            number = self._db.value(
                "INSERT INTO schedules VALUES (NULL, ?, ?, ?, ?, ?, ?) RETURNING number",
                *(
                    request.model_dump_json(),
                    sha256(public),
                    cron,
                    timezone,
                    first_run(cron, timezone, time.time()),
                    ends,
                ),
            )
            self._home.journal.append(
                "schedule", schedule=number, cron=cron, timezone=timezone, ends=ends, by=by
            )
        return int(number)

    def remove(self, number: int, *, by: str) -> None:
        with self._db.transaction():
            if not self._db.run("DELETE FROM schedules WHERE number = ? RETURNING 1", number):
                raise InputError(f"there is no schedule {number}")
            self._home.journal.append("unschedule", schedule=number, by=by)

    def queue_due(self, now: float) -> None:
        for schedule in self.all():
            if schedule.next_run <= now:
                with self._db.transaction():
                    following = first_run(schedule.cron, schedule.timezone, now)
                    self._db.run(
                        "UPDATE schedules SET next_run = ? WHERE number = ?", following, schedule.number
                    )
                    try:
                        self._queue(schedule)
                    except InputError as error:
                        logs.warning("a scheduled run was skipped", schedule=schedule.number, why=str(error))
                        self._home.journal.append("skip", schedule=schedule.number, why=str(error))
                    if schedule.ends and following > schedule.ends:
                        self.remove(schedule.number, by="its span")

    def _queue(self, schedule: Schedule) -> None:
        if any(job.schedule == schedule.number for job in self._jobs.in_states(UNENDED)):
            raise InputError("its last job has not ended")
        public = self._jobs.blobs.get(schedule.public)
        request = schedule.request.at(
            datetime.fromtimestamp(schedule.next_run, checked_zone(schedule.timezone))
        )
        self._submissions.queue(request, public, schedule=schedule.number, by=f"schedule {schedule.number}")
