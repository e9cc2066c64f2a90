"""The one owner of a job's cohort: who is in it, who is not and why, and its phase.

Others read this state and call the methods below. It changes only by the moves in `cohort_states.py`,
and nothing here calls back or writes to the store.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from fedkg.errors import InputError
from fedkg.task.stage import Step
from fedkg.transport.messages import offer_from_wire, offer_to_wire
from fedkg.transport.options import PIECE_BYTES
from fedkg.transport.pieces import data_of
from fedkg_coordinator.cohort_states import TRANSITIONS, Event, Phase
from fedkg_coordinator.jobs import JobRecord
from fedkg_coordinator.mailbox import WORK_LIMIT_DEADLINES, Absence, Declined, Mailboxes, Silent, Stalled
from fedkg_coordinator.metrics import CoordinatorMetrics
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.selection import Backoff, Members, mutually_trusting
from fedkg_coordinator.sharing import Sharing
from fedkg_crypto.cohort import Offer
from fedkg_crypto.errors import SecurityError
from fedkg_crypto.secure_sum import RunningSum
from fedkg_proto import fedkg_pb2 as wire

Answer = TypeVar("Answer")

# A restart explains one failure to get ready. A silo that runs out of memory there would fail for ever.
_UNREADY_BEFORE_BACKOFF, _UNREADY_BEFORE_PAUSE = 2, 3


class _OutsideHours(Absence):
    def __init__(self) -> None:
        super().__init__("it is outside its hours", at_fault=False)


class CohortManager:
    def __init__(
        self,
        job: JobRecord,
        roster: Roster,
        mailboxes: Mailboxes,
        metrics: CoordinatorMetrics,
        sharing: Sharing,
        former_members: Iterable[str],
    ) -> None:
        self._sharing = sharing
        self._job, self._roster, self._mailboxes, self._metrics = job, roster, mailboxes, metrics
        self._phase = Phase.DISSOLVED
        self._members: Members = {}
        self._sessions = dict.fromkeys(former_members, b"")
        """The last session id of every silo ever proposed. A new session may have lost its keys."""
        self._absences: dict[str, Absence] = {}
        self._backoff = Backoff()
        self._highest_step = job.next_step
        self.start_afresh()

    def start_afresh(self) -> None:
        """For a job that is new or was resumed. Backoff stays, so that a faulty silo is still found."""
        self._first_offer = True
        self._unready: Counter[str] = Counter()
        self._too_few_since: float | None = None
        self._blockers: list[str] = []

    @property
    def members(self) -> Members:
        """Empty unless a cohort has formed."""
        return self._members

    @property
    def absences(self) -> Mapping[str, str]:
        """Why each silo that was asked is not a member, or did not answer."""
        return {name: str(absence) for name, absence in self._absences.items()}

    @property
    def blockers(self) -> list[str]:
        """Silos that the job cannot do without, and for which it has waited long enough."""
        return self._blockers

    def reasons(self, names: Iterable[str]) -> str:
        return "; ".join(f"{name}: {self._absences[name]}" for name in sorted(names))

    def was_released(self, step: Step) -> bool:
        """Whether a silo released it, but the coordinator stopped before committing it."""
        return step.index < self._highest_step

    def is_backing_off(self, name: str, step: Step) -> bool:
        return self._backoff.excludes(name, step.index)

    def is_stale(self, step: Step) -> bool:
        """Whether a member has left or restarted or, between rounds, another silo could join."""
        silos = self._roster.silos()
        if self._phase is Phase.DISSOLVED or not self._is_intact(silos):
            return True
        outsiders = (n for n in silos if n not in self._members and not self.is_backing_off(n, step))
        return step.position == 0 and any(
            self._mailboxes[name].connected and not self._mailboxes[name].stalled and self._willing(name)
            for name in outsiders
        )

    def must_prepare(self, step: Step) -> bool:
        """In a new cohort, and at each group's first step in a stage, when its units are encoded."""
        return self._phase is Phase.FORMED or step.in_stage < self._job.spec.groups

    async def form(self, step: Step) -> None:
        """Leaves the cohort dissolved if too few silos can take part."""
        silos = self._roster.silos()
        before = self._members if self._is_intact(silos) else {}
        self._absences = {
            n: Absence("it was revoked", at_fault=False) for n in self._members if n not in silos
        }
        self._move(Event.OFFER, members={})
        accepted = await self._offer(silos, step)
        self._first_offer = False
        while members := self._choose({name: silos[name] for name in silos if name in accepted}, step):
            if members == before:
                return self._move(Event.MEMBERS_UNCHANGED, members=members)
            self._move(Event.PROPOSE)
            if not (failed := await self._agree_keys(members, step)):
                self._too_few_since, self._blockers = None, []
                return self._move(Event.KEYS_AGREED, members=members)
            before, accepted = {}, accepted - failed
        self._blockers = self._timed_out_silos(len(accepted))
        return self.dissolve()

    async def prepare(self, request: wire.Step, step: Step) -> None:
        """The ready phase. Dissolves the cohort unless every member is ready, and is still there."""
        self._move(Event.PREPARE)
        instruction = wire.Instruction(prepare=request)
        needed = [name for name in self._members if self.is_backing_off(name, step)]
        ready = await self._from_each(self._members, lambda n: self._ask(n, instruction, "accepted"), step)
        for name in self._members:
            self._unready[name] = 0 if name in ready else self._unready[name] + 1
            if self._unready[name] >= _UNREADY_BEFORE_BACKOFF and not self.is_backing_off(name, step):
                self._backoff.add_fault(name, str(self._absences[name]), step.index)
        self._blockers = [name for name in needed if self._unready[name] >= _UNREADY_BEFORE_PAUSE]
        # Those who were ready first may have waited for a long time.
        still_there = all(self._mailboxes[name].connected for name in self._members)
        if len(ready) == len(self._members) and still_there and self._is_intact(self._roster.silos()):
            self._move(Event.ALL_READY)
        else:
            self.dissolve()

    async def collect(self, request: wire.Step, words: RunningSum, step: Step) -> set[str]:
        """Adds each member's release to `words`. Returns those who sent none, and then dissolves."""
        self._move(Event.REQUEST_RELEASES)

        async def receive(name: str) -> None:
            due, began = set(range(0, words.release_bytes, PIECE_BYTES)), self._mailboxes.clock.now()

            def take(piece: wire.Piece, offset: int | None = None) -> None:
                """A silo that answers again after a broken connection sends some pieces twice."""
                offset = piece.offset if offset is None else offset
                if offset in due:
                    words.add(data_of(piece, offset=offset, whole_length=words.release_bytes), offset)
                    due.remove(offset)

            instruction, asked = wire.Instruction(step=request), 0
            while due:
                report = await self._mailboxes[name].ask(
                    instruction, "release", self._job.spec.deadline_s, take
                )
                try:
                    take(report.release, asked)
                except InputError as error:
                    raise Absence(f"it sent a malformed release: {error}", at_fault=True) from None
                instruction = wire.Instruction(more=wire.More(offset=(asked := min(due, default=0))))
            self._metrics.released(name, words.release_bytes, self._mailboxes.clock.now() - began)

        missing = self._members.keys() - await self._from_each(self._members, receive, step)
        if missing:
            self.dissolve()
        else:
            self._move(Event.STEP_SUMMED)
        return missing

    def give_up_step(self) -> None:
        """Makes `collect` return without the releases that are still due."""
        for name in self._members:
            self._mailboxes[name].withdraw("the job was stopped before it had answered")

    def reject_sum(self) -> None:
        """The masks did not cancel."""
        self._backoff.suspect_next(self._members)
        self.dissolve()

    def dissolve(self) -> None:
        self._move(Event.DISSOLVE, members={})

    def _move(self, event: Event, *, members: Members | None = None) -> None:
        self._phase = TRANSITIONS[self._phase, event]
        if members is not None:
            self._members = members

    def _willing(self, name: str) -> bool:
        return not self._mailboxes[name].gone and self._mailboxes[name].status.available

    def _is_intact(self, silos: Members) -> bool:
        return all(
            silos.get(name) == key
            and self._willing(name)
            and self._mailboxes[name].session == self._sessions[name]
            for name, key in self._members.items()
        )

    def _timed_out_silos(self, accepted_count: int) -> list[str]:
        """With too few silos: those that have stalled, and former members that have been silent as long."""
        now, spec = self._mailboxes.clock.now(), self._job.spec
        outside_hours = sum(isinstance(absence, _OutsideHours) for absence in self._absences.values())
        if accepted_count + outside_hours >= spec.least_cohort:
            self._too_few_since = None
            return []
        if self._too_few_since is None:
            self._too_few_since = now
        waited, limit = now - self._too_few_since, WORK_LIMIT_DEADLINES * spec.deadline_s
        silent = (
            n for n, absence in self._absences.items() if isinstance(absence, Silent) and n in self._sessions
        )
        dead = [name for name in silent if min(waited, self._mailboxes[name].silent_s) >= limit]
        return dead + [name for name, absence in self._absences.items() if isinstance(absence, Stalled)]

    async def _ask(self, name: str, instruction: wire.Instruction, expected: str) -> wire.Report:
        return await self._mailboxes[name].ask(instruction, expected, self._job.spec.deadline_s)

    async def _from_each(
        self, names: Iterable[str], ask: Callable[[str], Awaitable[Answer]], step: Step
    ) -> dict[str, Answer]:
        """Waits for every silo, never for a quorum, and notes why any did not answer."""
        answers = {}

        async def one(name: str) -> None:
            try:
                answers[name] = await ask(name)
            except Absence as absence:
                self._absences[name] = absence
                if absence.at_fault:
                    self._backoff.add_fault(name, str(absence), step.index)

        await asyncio.gather(*map(one, names))
        return answers

    async def _offer(self, silos: Members, step: Step) -> set[str]:
        """Offers the job, and returns the silos that accept. Only the first offer waits for absent silos."""
        job = self._job
        job_offer = wire.Instruction(job_offer=wire.JobOffer(spec=job.spec_text))
        # Only the step under way at a crash can be missing from the store, unless that was restored.
        max_next_step = len(job.spec.steps) if job.restored else max(job.next_step + 1, step.index)
        responsive = sum(not self._mailboxes[name].stalled for name in silos)
        wait_for_stalled = self._first_offer and responsive < job.spec.least_cohort

        async def offer(name: str) -> None:
            mailbox = self._mailboxes[name]
            if mailbox.gone:
                raise Absence("it is not connected", at_fault=False)
            if mailbox.stalled and not wait_for_stalled:
                raise Stalled
            if not (self._first_offer or mailbox.connected):
                raise Silent("it is not connected", at_fault=False)
            try:
                next_step = (await self._ask(name, job_offer, "accepted")).accepted.next_step
            except Declined as declined:
                # Declining costs the others nothing, and may change at any moment.
                raise Absence(str(declined), at_fault=False) from None
            if next_step > max_next_step:
                raise Absence("it claims steps that were never asked for", at_fault=True)
            self._highest_step = max(self._highest_step, next_step)
            if not self._willing(name):
                raise _OutsideHours

        return set(await self._from_each(silos, offer, step))

    def _choose(self, candidates: Members, step: Step) -> Members:
        """The members, or none if too few qualify. Silos in backoff are taken only if the job needs them."""
        least = self._job.spec.least_cohort
        candidates = {name: key for name, key in candidates.items() if self._may_have_model(name)}
        trusted = {name: set(self._mailboxes[name].status.trusted) for name in candidates}
        preferred = {name: key for name, key in candidates.items() if not self.is_backing_off(name, step)}
        members, left_out = mutually_trusting(preferred, trusted)
        if len(members) >= least:
            left_out |= {name: self._backoff.reason(name) for name in candidates if name not in preferred}
        else:
            members, left_out = mutually_trusting(candidates, trusted)
        self._absences = {name: why for name, why in self._absences.items() if name not in members}
        self._absences |= {name: Absence(why, at_fault=False) for name, why in left_out.items()}
        return members if len(members) >= least else {}

    def _may_have_model(self, name: str) -> bool:
        if name not in self._roster.silos():
            return False
        if objectors := self._sharing.objectors(name, self._job.number):
            names = ", ".join(sorted(objectors))
            why = f"it is not trusted by {names}, whose releases are in the model"
            self._absences[name] = Absence(why, at_fault=False)
        return not objectors

    async def _agree_keys(self, members: Members, step: Step) -> set[str]:
        """Runs the key exchange. Returns the members that failed it."""
        identities = list(members.values())
        proposal = wire.Instruction(
            proposal=wire.Proposal(
                spec=self._job.spec_text,
                members=[each.raw for each in identities],
                lineage=self._sharing.declared_lineage(self._job),
            )
        )

        async def propose(name: str) -> Offer:
            self._sessions.setdefault(name, b"")
            report = await self._ask(name, proposal, "offer")
            self._sessions[name] = report.session
            if report.offer.identity != members[name].raw:
                raise Absence("it signed in another's name", at_fault=True)
            try:
                offer = offer_from_wire(report.offer)
                offer.verify(self._job.hash, identities, identities)
            except SecurityError:
                raise Absence("its signed key is not valid", at_fault=True) from None
            return offer

        offers = await self._from_each(members, propose, step)
        if len(offers) < len(members):
            return members.keys() - offers

        async def hand_over(name: str) -> wire.Report:
            keys = (offer_to_wire(offer.addressed_to(members[name])) for offer in offers.values())
            return await self._ask(name, wire.Instruction(cohort=wire.Cohort(offers=keys)), "accepted")

        return members.keys() - await self._from_each(members, hand_over, step)
