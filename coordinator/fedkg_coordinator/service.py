"""The calls of fedkg.proto. The gate has checked the caller's role before any of them runs."""

import asyncio
import time
from dataclasses import asdict, dataclass
from itertools import islice

from fedkg.engine.spec import JobRequest
from fedkg.errors import InputError
from fedkg.storage.journal import PAGE
from fedkg_coordinator import views
from fedkg_coordinator.access import CALLER, ISSUER
from fedkg_coordinator.home import Home
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.mailbox import Mailboxes
from fedkg_coordinator.planner import Planner
from fedkg_coordinator.roster import Roster, Standing
from fedkg_coordinator.runner import Runner
from fedkg_coordinator.schedules import Schedules
from fedkg_coordinator.sharing import Sharing
from fedkg_coordinator.states import STATE_OF_ACTION, JobState
from fedkg_coordinator.submissions import Submissions
from fedkg_coordinator.timetable import Timetable, span_end
from fedkg_crypto.certificates import Certificate, Role
from fedkg_proto import fedkg_pb2 as wire
from fedkg_proto.fedkg_pb2_grpc import CoordinatorServicer

_LISTED_JOBS = 100
_PAGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Service(CoordinatorServicer):
    home: Home
    roster: Roster
    jobs: Jobs
    mailboxes: Mailboxes
    submissions: Submissions
    schedules: Schedules
    planner: Planner
    runner: Runner
    sharing: Sharing

    async def Enrol(self, request: wire.EnrolRequest, _: object) -> wire.Certificate:
        issued = self.roster.enrol(CALLER.get(), request.signing_request, request.identity, request.proof)
        return self._issued(issued)

    async def Renew(self, request: wire.CertificateRequest, _: object) -> wire.Certificate:
        return self._issued(self.roster.renew(CALLER.get(), request.signing_request))

    def _issued(self, certificate: Certificate) -> wire.Certificate:
        return wire.Certificate(
            pem=certificate.pem, address=self.home.settings.address, authorities=self.home.authorities.pem
        )

    async def CheckIn(self, request: wire.CheckInRequest, _: object) -> wire.Directions:
        self.roster.check_in(CALLER.get(), ISSUER.get(), request.approved_address)
        return wire.Directions(
            authorities=self.home.authorities.pem, next_address=self.home.announced_address or ""
        )

    async def Describe(self, request: wire.Empty, _: object) -> wire.Description:
        caller = CALLER.get()
        silos = [wire.Member(name=name, identity=key.raw) for name, key in self.roster.silos().items()]
        return wire.Description(name=caller.name, role=caller.role, time=time.time(), silos=silos)

    async def Fetch(self, request: wire.FetchRequest, _: object) -> wire.Piece:
        self.sharing.check_fetch(CALLER.get(), request.digest)
        return self.jobs.blobs.piece(request.digest, request.offset)

    async def Exchange(self, request: wire.Report, _: object) -> wire.Instruction:
        silo = CALLER.get().name
        if not request.leaving and self.roster.record_status(silo, request.status):
            # Another silo may now be trusted with a model.
            self.mailboxes.tell_outcomes()
        return await self.mailboxes.exchange(silo, request)

    async def Heartbeat(self, request: wire.Empty, _: object) -> wire.Empty:
        self.mailboxes[CALLER.get().name].heartbeat()
        return wire.Empty()

    async def Deliver(self, request: wire.Delivery, _: object) -> wire.Empty:
        self.mailboxes[CALLER.get().name].deliver(request)
        return wire.Empty()

    async def ListMembers(self, request: wire.Empty, _: object) -> wire.Members:
        return wire.Members(
            members=[
                wire.Member(
                    name=member.name,
                    role=member.role,
                    standing=member.standing,
                    identity=member.identity,
                    connected=member.role == Role.SILO and self.mailboxes[member.name].connected,
                    certificate_expires=member.expires,
                )
                for member in self.roster.members()
            ]
        )

    async def ListJobs(self, request: wire.JobChoice, _: object) -> wire.Jobs:
        chosen = (
            [self.jobs.get(request.number)]
            if request.number
            else self.jobs.in_states(JobState)[-_LISTED_JOBS:]
        )
        return wire.Jobs(
            jobs=[views.job_view(self.jobs, job, self.runner.waits(job.number)) for job in chosen]
        )

    async def ListSchedules(self, request: wire.Empty, _: object) -> wire.Schedules:
        return wire.Schedules(
            schedules=[views.schedule_view(self.planner, each) for each in self.schedules.all()]
        )

    async def MakeReport(self, request: wire.JobChoice, _: object) -> wire.Blob:
        make = views.csv_of if request.csv else views.report_of
        page = await asyncio.to_thread(make, self.jobs, self.jobs.get(request.number))
        return wire.Blob(digest=self.jobs.blobs.pass_through(page))

    async def ReadAudit(self, request: wire.AuditRequest, _: object) -> wire.AuditPage:
        page, size = wire.AuditPage(), 0
        for entry in islice(self.home.journal.entries(after=min(request.after, 2**62)), PAGE):
            page.entries.append(wire.AuditEntry(**asdict(entry)))
            if (size := size + len(entry.body)) > _PAGE_BYTES:
                break
        return page

    async def Invite(self, request: wire.InviteRequest, _: object) -> wire.Certificate:
        by = CALLER.get().name
        issued = self.roster.invite(
            request.name, request.role, request.signing_request, request.valid_s, by=by
        )
        return self._issued(issued)

    async def SetStanding(self, request: wire.StandingRequest, _: object) -> wire.Empty:
        standing = Standing.APPROVED if request.approved else Standing.REVOKED
        self.roster.set_standing(request.name, standing, by=CALLER.get().name)
        if standing is Standing.REVOKED:
            self.mailboxes[request.name].leave("it was revoked")
        self.runner.wake()
        return wire.Empty()

    async def Upload(self, request: wire.UploadRequest, _: object) -> wire.Empty:
        self.jobs.blobs.receive(request.digest, request.piece)
        return wire.Empty()

    async def Submit(self, request: wire.SubmitRequest, _: object) -> wire.Submission:
        wanted, public = (
            JobRequest.parse(request.request, "the job"),
            self.jobs.blobs.uploaded(request.public),
        )
        if not 0 <= request.not_before < 2**33:
            raise InputError("the job's start is not a usable time")
        now = time.time()
        timetable = _timetable(request, now)
        forecast = self.planner.forecast(wanted, public, timetable, now)
        if request.plan_epsilon:
            wanted = wanted.model_copy(update={"epsilon": forecast.largest_epsilon()})
            forecast = self.planner.forecast(wanted, public, timetable, now)
        forecast.check()
        submission = await asyncio.to_thread(self.submissions.preview, wanted, public)
        submission.notes.extend(forecast.notes())
        if timetable.ends:
            submission.runs, submission.last_run = len(timetable.runs), timetable.times[-1]
        by = CALLER.get().name
        if request.dry_run:
            return submission
        if request.cron:
            submission.number = self.schedules.add(
                wanted, public, request.cron, request.timezone, ends=timetable.ends, by=by
            )
        else:
            submission.number = self.submissions.queue(wanted, public, not_before=request.not_before, by=by)
        return submission

    async def Steer(self, request: wire.SteerRequest, _: object) -> wire.Job:
        if request.action not in STATE_OF_ACTION:
            raise InputError(f"unknown action {request.action!r}")
        by, state = CALLER.get().name, STATE_OF_ACTION[request.action]
        if not self.jobs.move(request.number, state, f"by {by}", by=by):
            raise InputError(
                f"cannot {request.action} job {request.number}: it is {self.jobs.get(request.number).state}"
            )
        self.runner.wake(request.number)
        return views.job_view(self.jobs, self.jobs.get(request.number))

    async def Unschedule(self, request: wire.ScheduleChoice, _: object) -> wire.Empty:
        self.schedules.remove(request.number, by=CALLER.get().name)
        return wire.Empty()


def _timetable(request: wire.SubmitRequest, now: float) -> Timetable:
    if request.cron:
        ends = span_end(request.span, request.timezone, now) if request.span else None
        return Timetable.repeating(request.cron, request.timezone, now, ends)
    if request.span or request.plan_epsilon:
        raise InputError("--for goes with --cron")
    return Timetable.once(max(request.not_before, now))
