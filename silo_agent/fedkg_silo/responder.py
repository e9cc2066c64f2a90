"""Answers the coordinator's instructions. The answer is a release, a signed key, a yes or a fixed code."""

from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta

from fedkg.engine.spec import MAX_SILOS
from fedkg.privacy.lineage import Lineage
from fedkg.service import logs
from fedkg.task.query import QueryTask
from fedkg.transport.messages import offer_from_wire, offer_to_wire, params_from_wire
from fedkg.transport.pieces import piece_of
from fedkg_crypto.hashing import sha256
from fedkg_crypto.identity import Identity
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import answers
from fedkg_silo.admission import (
    admit,
    check_cohort,
    check_job,
    least_colluders,
    limits_of,
    read_spec,
    tasks_on_offer,
)
from fedkg_silo.home import Home
from fedkg_silo.lineage import read_declared, receipt_for
from fedkg_silo.participation import Fetch, Participation, open_job, receive_model
from fedkg_silo.refusal import Refusal, refusing
from fedkg_silo.repeats import Repeats
from fedkg_silo.shared_model import SharedModel, stored_job
from fedkg_silo.witness import Witness
from fedkg_silo.worker import Worker

# A silo says that it is unavailable this long before its hours end, so that no step is lost.
_NOTICE = timedelta(seconds=30)
# Preparing is free, so without a limit a coordinator could time the silo on any number of models.
_MAX_UNPAID_PREPARATIONS = 3


class Responder:
    def __init__(self, home: Home, fetch: Fetch, worker: Worker) -> None:
        self._home, self._fetch, self._worker = home, fetch, worker
        self._witness = Witness(home)
        self._current: Participation | None = None
        self._declared = Lineage()
        self._last_refusal = ""
        self._unpaid_preparations = 0
        self._repeats = Repeats()

    def status(self) -> wire.SiloStatus:
        policy, decisions, ledger = self._home.policy, self._home.registry.now(), self._home.ledger
        now = datetime.now(UTC)
        return wire.SiloStatus(
            trusted=decisions.trusted,
            datasets=[
                limits_of(self._home, dataset, task)
                for dataset in decisions.datasets.values()
                for task in tasks_on_offer(policy, dataset)
            ],
            open_jobs=[job for job, account in ledger.accounts().items() if account.open],
            available=policy.is_open(now) and policy.is_open(now + _NOTICE),
            least_colluders=min(least_colluders(self._home), MAX_SILOS),
        )

    def answer(self, instruction: wire.Instruction) -> wire.Report:
        try:
            report = self.follow(instruction)
        except Refusal as refusal:
            if str(refusal) != self._last_refusal:
                self._last_refusal = str(refusal)
                logs.warning("refused", code=wire.Reason.Name(refusal.reason), cause=str(refusal))
            report = wire.Report(refused=refusal.reason)
        report.ticket = instruction.ticket
        return report

    def follow(self, instruction: wire.Instruction) -> wire.Report:
        """Like `answer`, but raises a refusal and does not log it."""
        if instruction.WhichOneof("kind") not in (None, "outcome"):
            self._witness.check_only_copy()
        match instruction.WhichOneof("kind"):
            case "job_offer":
                admit(self._home, instruction.job_offer.spec)
                account = self._home.ledger.open_account(sha256(instruction.job_offer.spec))
                return wire.Report(accepted=wire.Accepted(next_step=account.next_step))
            case "proposal":
                return wire.Report(offer=self._propose(instruction.proposal))
            case "cohort":
                with refusing(wire.BAD_KEYS):
                    offers = [offer_from_wire(offer) for offer in instruction.cohort.offers]
                self._participation().complete(offers)
            case "prepare":
                self._prepare(instruction.prepare)
            case "step":
                return wire.Report(release=self._step(instruction.step))
            case "more":
                return wire.Report(release=piece_of(self.last_release, instruction.more.offset))
            case "outcome":
                self._conclude(instruction.outcome)
            case _:
                return wire.Report()
        return wire.Report(accepted=wire.Accepted())

    @property
    def last_release(self) -> memoryview:
        """It has been paid for."""
        return self._participation().last_release

    def _participation(self, job: bytes | None = None) -> Participation:
        if self._current is None or job not in (None, self._current.job_hash):
            raise Refusal(wire.NO_COHORT)
        return self._current

    def _propose(self, proposal: wire.Proposal) -> wire.Offer:
        declared = read_declared(proposal.lineage)
        spec, job = admit(self._home, proposal.spec), sha256(proposal.spec)
        with refusing(wire.BAD_KEYS):
            members = [Identity(raw) for raw in proposal.members]
        check_cohort(self._home, spec, members)
        if self._current is None or self._current.job_hash != job:
            with self._repeats.limited(job):
                self._current = None  # Frees one job's units before the next one's are read.
                self._current = Participation(self._home, job, spec, self._fetch, self._witness)
        self._declared = declared
        logs.info("joining a cohort", job=spec.number, members=len(members))
        return offer_to_wire(self._current.propose(members))

    def _prepare(self, step: wire.Step) -> None:
        """Past the limit the silo is ready at once, and does the work when it is asked to release."""
        current = self._participation(step.job)
        if self._unpaid_preparations < _MAX_UNPAID_PREPARATIONS:
            with self._in_stage_of(current, step):
                current.prepare(params_from_wire(step.params), step.model)
            self._unpaid_preparations += 1

    def _step(self, step: wire.Step) -> wire.Piece:
        current, params = self._participation(step.job), params_from_wire(step.params)
        spec = current.job.spec
        with self._in_stage_of(current, step):
            is_new = current.release(params, step.model)
        if is_new:
            self._unpaid_preparations = 0
        if params.step and is_new and spec.personalises_after(spec.steps[params.step - 1]):
            receipt = receipt_for(self._home, current.job_hash, spec, self._declared, final=False)
            self._home.ledger.record_receipt(current.job_hash, receipt)
            shared = SharedModel(current.job_hash, current.job, current.snapshot.state, final=False)
            self._worker.refit(shared)
        return piece_of(current.last_release, 0)

    def _in_stage_of(self, current: Participation, step: wire.Step) -> AbstractContextManager[None]:
        steps = current.job.spec.steps
        # A step beyond the plan is refused later.
        return self._repeats.limited(
            (current.job_hash, steps[min(step.params.step, len(steps) - 1)].stage.name)
        )

    def _conclude(self, outcome: wire.Outcome) -> None:
        current = self._current if self._current and self._current.job_hash == outcome.job else None
        if current:
            self._current = None
        self._home.ledger.close(outcome.job)
        if outcome.spec:
            self._take_model(outcome, current)

    def _take_model(self, outcome: wire.Outcome, current: Participation | None) -> None:
        """Each job's model is taken once, so outcomes cause no more refits than the policy allows jobs."""
        spec, job_hash = read_spec(outcome.spec), sha256(outcome.spec)
        if job_hash != outcome.job:
            raise Refusal(wire.MALFORMED, "the outcome names one job and describes another")
        check_job(self._home, job_hash, spec, finished=True)
        taken = [job for job, receipt in self._home.ledger.receipts(spec.dataset).items() if receipt.final]
        # A crash may have come between the newest receipt and storing its model.
        if job_hash in taken[:-1] or job_hash == stored_job(self._home, spec.dataset):
            return
        if answers.folder_for(self._home, spec.dataset, job_hash).exists():
            return
        receipt = receipt_for(self._home, job_hash, spec, read_declared(outcome.lineage), final=True)
        job = current.job if current else open_job(spec, self._fetch)
        snapshot = receive_model(
            job, current.snapshot if current else job.start().for_silos, outcome.model, self._fetch
        )
        self._home.ledger.record_receipt(job_hash, receipt)
        shared = SharedModel(job_hash, job, snapshot.state, final=True)
        if isinstance(job.task, QueryTask):
            answers.store(self._home, shared)
            logs.info("received a finished job's answer", job=spec.number)
            return
        shared.store(self._home)
        logs.info("received a finished job's model", job=spec.number)
        self._worker.refit(shared)
