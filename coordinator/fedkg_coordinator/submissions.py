"""From an admin's request to a queued job, with its plan shown and its headroom proved beforehand."""

import math

from fedkg.engine.job import Job, StepRequest
from fedkg.engine.spec import JobRequest, JobSpec, third_of
from fedkg.engine.task_check import require_sound
from fedkg.errors import InputError
from fedkg.privacy.accounting import cost_of, guarantee_of
from fedkg.task.query import QueryTask
from fedkg.task.registry import get_task
from fedkg_coordinator.jobs import JobRecord, Jobs, model_guarantee
from fedkg_coordinator.mailbox import Mailboxes
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.states import RUNNABLE
from fedkg_crypto.secure_sum import CHECK_WORDS
from fedkg_proto import PROTOCOL
from fedkg_proto import fedkg_pb2 as wire


def planned_guarantee(spec: JobSpec) -> wire.Guarantee:
    return wire.Guarantee(**guarantee_of(spec, spec.cost_of(spec.steps)).model_dump())


class Submissions:
    def __init__(self, jobs: Jobs, roster: Roster, mailboxes: Mailboxes) -> None:
        self._jobs, self._roster, self._mailboxes = jobs, roster, mailboxes

    def fix(self, request: JobRequest, public: bytes) -> JobSpec:
        if isinstance(get_task(request.task), QueryTask) and (
            request.groups > 1 or request.start_from is not None
        ):
            raise InputError(
                f"a {request.task} job reads all users afresh, so it takes neither --groups nor --from"
            )
        cost, silos = cost_of(request.epsilon, request.delta), len(self._roster.silos())
        floor = self._highest_floor(request.task, request.dataset or request.task)
        spec = request.fix(
            number=self._jobs.next_number(), cost=cost, public=public, roster_size=silos, floor=floor
        )
        self._jobs.origin(spec, request.start_from)
        return spec

    def _highest_floor(self, task: str, dataset: str) -> int:
        """The highest floor on c that a silo has stated, among those that a cohort with it could meet.

        So neither an impossible floor nor that of a silo which nobody trusts holds the others up.
        """
        silos, statuses = self._roster.silos(), self._roster.statuses
        offering = [
            name
            for name in silos
            if name not in statuses
            or any((d.task, d.name) == (task, dataset) for d in statuses[name].datasets)
        ]
        floors = {name: statuses[name].least_colluders for name in offering if name in statuses}
        trusted = {name: set(statuses[name].trusted) for name in floors}
        fingerprints = {name: silos[name].fingerprint for name in offering}

        def trusts(one: str, other: str) -> bool:
            return one == other or one not in trusted or fingerprints[other] in trusted[one]

        for name, floor in sorted(floors.items(), key=lambda item: -item[1]):
            peers = [n for n in offering if trusts(n, name) and trusts(name, n) and floors.get(n, 1) <= floor]
            if len(peers) >= floor + 2:
                return floor
        return 1

    def revise(self, job: JobRecord) -> bool:
        """Brings a job that has not started up to date with the silos' floors and the latest model.

        Returns whether it changed. c only rises, so a silo cannot have a job revised again and again.
        """
        if job.state not in RUNNABLE or self._jobs.part_digests(job.number):
            return False
        spec = job.spec
        if job.default_colluders:
            c = max(third_of(len(self._roster.silos())), self._highest_floor(job.task, job.dataset))
            if c > spec.colluders:
                spec = spec.model_copy(update={"colluders": c, "least_cohort": max(spec.least_cohort, c + 2)})
        if spec.groups > 1 and spec.protocol < PROTOCOL:
            spec = spec.model_copy(update={"protocol": PROTOCOL})
        return self._jobs.revise(job, spec)

    def preview(self, request: JobRequest, public: bytes) -> wire.Submission:
        spec = self.fix(request, public)
        require_sound(get_task(spec.task))
        job, origin = Job(spec, public), self._jobs.origin(spec, request.start_from)
        earlier, start = None, f"afresh: {origin.why_afresh}"
        if origin.job:
            earlier = self._jobs.as_earlier(origin.job)
            carried = job.task.carried_over(job.context, earlier.context)
            start = f"from job {origin.job.number}" + (f": {carried}" if carried else "")
        snapshot = job.start(earlier)
        job.first_requests(snapshot, spec.least_cohort)
        members = max(len(self._roster.silos()), spec.least_cohort)
        firsts = job.first_requests(snapshot, members)
        stages = [_stage_plan(first, spec.groups) for first in firsts]
        budgets = [wire.Budget(silo=silo, runs_left=left) for silo, left in self.runs_left(spec).items()]
        ancestors = self._jobs.ancestors_if_started_now(spec, request.start_from)
        model = wire.Guarantee(**model_guarantee(spec, spec.cost_of(spec.steps), ancestors).model_dump())
        return wire.Submission(
            planned=planned_guarantee(spec),
            model=model,
            stages=stages,
            budgets=budgets,
            start=start,
            expected_errors=job.expected_errors(members),
        )

    def runs_left(self, spec: JobSpec) -> dict[str, int]:
        """For the silos that have said, since the coordinator started, what their yearly limits have left."""
        cost = spec.cost_of(spec.steps)
        return {
            silo: int(min(max(dataset.cost_left / cost, 0), 10**6))
            for silo in self._roster.silos()
            for dataset in self._mailboxes[silo].status.datasets
            if (dataset.task, dataset.name) == (spec.task, spec.dataset) and math.isfinite(dataset.cost_left)
        }

    def queue(
        self,
        request: JobRequest,
        public: bytes,
        *,
        not_before: float = 0,
        schedule: int | None = None,
        by: str,
    ) -> int:
        spec = self.fix(request, public)
        self._jobs.add(
            spec,
            public,
            start_from=request.start_from,
            not_before=not_before,
            schedule=schedule,
            default_colluders=request.colluders is None,
            by=by,
        )
        self._mailboxes.changed.set()
        return spec.number


def _stage_plan(first: StepRequest, groups: int) -> wire.StagePlan:
    stage, params = first.step.stage, first.params
    return wire.StagePlan(
        name=stage.name,
        rounds=stage.rounds,
        steps=stage.rounds * stage.steps,
        budget_share=first.step.share * stage.rounds * stage.steps / groups,
        noise_multiplier=params.noise_multiplier,
        release_bytes=(params.size + CHECK_WORDS) * params.bits // 8,
    )
