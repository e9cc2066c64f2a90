"""From an admin's request to a queued job, with its plan shown and its headroom proved beforehand."""

import math

from fedkg.engine.job import Job, StepRequest
from fedkg.engine.spec import JobRequest, JobSpec
from fedkg.privacy.accounting import cost_of, guarantee_of
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.mailbox import Mailboxes
from fedkg_coordinator.roster import Roster
from fedkg_crypto.secure_sum import CHECK_WORDS
from fedkg_proto import fedkg_pb2 as wire


def planned_guarantee(spec: JobSpec) -> wire.Guarantee:
    return wire.Guarantee(**guarantee_of(spec, spec.cost_of(spec.steps)).model_dump())


class Submissions:
    def __init__(self, jobs: Jobs, roster: Roster, mailboxes: Mailboxes) -> None:
        self._jobs, self._roster, self._mailboxes = jobs, roster, mailboxes

    def fix(self, request: JobRequest, public: bytes) -> JobSpec:
        cost, silos = cost_of(request.epsilon, request.delta), len(self._roster.silos())
        spec = request.fix(number=self._jobs.next_number(), cost=cost, public=public, roster_size=silos)
        self._jobs.earlier(spec, request.start_from)
        return spec

    def preview(self, request: JobRequest, public: bytes) -> wire.Submission:
        spec = self.fix(request, public)
        job, earlier = Job(spec, public), self._jobs.earlier(spec, request.start_from)
        snapshot = job.start(self._jobs.snapshot(earlier.number).state if earlier else None)
        job.first_requests(snapshot, spec.least_cohort)
        firsts = job.first_requests(snapshot, max(len(self._roster.silos()), spec.least_cohort))
        stages = [_stage_plan(first, spec.groups) for first in firsts]
        budgets = [wire.Budget(silo=silo, runs_left=left) for silo, left in self.runs_left(spec).items()]
        return wire.Submission(planned=planned_guarantee(spec), stages=stages, budgets=budgets)

    def runs_left(self, spec: JobSpec) -> dict[str, int]:
        """For the silos that have said, since the coordinator started, what their ledgers have left."""
        cost = spec.cost_of(spec.steps)
        return {
            silo: int(min(max(dataset.cost_left / cost, 0), 10**6))
            for silo in self._roster.silos()
            for dataset in self._mailboxes[silo].profile.datasets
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
            spec, public, start_from=request.start_from, not_before=not_before, schedule=schedule, by=by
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
