"""The one owner of a job's cohort: who is in it, who is not and why, and its phase.

Others read this state and call the methods below. It changes only by the moves in `cohort_states.py`,
and nothing here calls back or writes to the store.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from fedkg.errors import InputError
from fedkg.task.stage import Step
from fedkg.transport.messages import offer_from_wire
from fedkg.transport.pieces import data_of
from fedkg_coordinator.cohort_states import TRANSITIONS, Event, Phase
from fedkg_coordinator.jobs import JobRecord
from fedkg_coordinator.mailbox import Absence, Declined, Mailboxes
from fedkg_coordinator.metrics import CoordinatorMetrics
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.selection import Backoff, Members, mutually_trusting
from fedkg_coordinator.sharing import Sharing
from fedkg_crypto.errors import SecurityError
from fedkg_crypto.secure_sum import RunningSum
from fedkg_proto import fedkg_pb2 as wire

Answer = TypeVar("Answer")


class CohortManager:
    def __init__(
        self,
        job: JobRecord,
        roster: Roster,
        mailboxes: Mailboxes,
        metrics: CoordinatorMetrics,
        sharing: Sharing,
    ) -> None:
        self._sharing = sharing
        self._job, self._roster, self._mailboxes, self._metrics = job, roster, mailboxes, metrics
        self._phase = Phase.DISSOLVED
        self._members: Members = {}
        self._absences: dict[str, str] = {}
        self._backoff = Backoff()
        self._first_offer = True
        self._highest_step = job.next_step

    @property
    def members(self) -> Members:
        """Empty unless a cohort has formed."""
        return self._members

    @property
    def absences(self) -> Mapping[str, str]:
        """Why each silo that was asked is not a member, or did not answer."""
        return self._absences

    def was_released(self, step: Step) -> bool:
        """Whether a silo released it to a coordinator that did not live to commit it."""
        return step.index < self._highest_step

    def is_backing_off(self, name: str, step: Step) -> bool:
        return self._backoff.excludes(name, step.index)

    def is_stale(self, step: Step) -> bool:
        """Whether a member has left or, between rounds, another silo could join."""
        silos = self._roster.silos()
        if self._phase is Phase.DISSOLVED or any(
            silos.get(name) != key or not self._willing(name) for name, key in self._members.items()
        ):
            return True
        outsiders = (n for n in silos if n not in self._members and not self.is_backing_off(n, step))
        return step.position == 0 and any(
            self._mailboxes[name].connected and self._willing(name) for name in outsiders
        )

    async def form(self, step: Step) -> None:
        """Leaves the cohort dissolved if too few silos can take part."""
        before, silos = self._members, self._roster.silos()
        self._move(Event.OFFER, members={})
        self._absences = {name: "it was revoked" for name in before if name not in silos}
        accepted = await self._offer(silos, step)
        self._first_offer = False
        while members := self._choose({name: silos[name] for name in silos if name in accepted}, step):
            if members == before:
                return self._move(Event.MEMBERS_UNCHANGED, members=members)
            self._move(Event.PROPOSE)
            if not (failed := await self._agree_keys(members, step)):
                return self._move(Event.KEYS_AGREED, members=members)
            before, accepted = {}, accepted - failed
        return self.dissolve()

    async def collect(self, request: wire.Step, words: RunningSum, step: Step) -> set[str]:
        """Adds each member's release to `words`. Returns those who sent none, and then dissolves."""
        self._move(Event.REQUEST_RELEASES)

        async def receive(name: str, deadline: float) -> None:
            instruction, offset = wire.Instruction(step=request), 0
            began = asyncio.get_running_loop().time()
            while offset < words.release_bytes:
                piece = (await self._mailboxes[name].ask(instruction, "release", deadline)).release
                try:
                    data = data_of(piece, offset=offset, whole_length=words.release_bytes)
                except InputError as error:
                    raise Absence(f"it sent a malformed release: {error}", at_fault=True) from None
                words.add(data, offset)
                offset += len(data)
                instruction = wire.Instruction(more=wire.More(offset=offset))
            self._metrics.released(name, offset, asyncio.get_running_loop().time() - began)

        missing = self._members.keys() - await self._from_each(self._members, receive, step)
        if missing:
            self.dissolve()
        else:
            self._move(Event.STEP_SUMMED)
        return missing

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

    async def _from_each(
        self, names: Iterable[str], ask: Callable[[str, float], Awaitable[Answer]], step: Step
    ) -> dict[str, Answer]:
        """Waits for every silo until the deadline, never for a quorum, and notes why any did not answer."""
        deadline = asyncio.get_running_loop().time() + self._job.spec.deadline_s
        answers = {}

        async def one(name: str) -> None:
            try:
                answers[name] = await ask(name, deadline)
            except Absence as absence:
                self._absences[name] = str(absence)
                if absence.at_fault:
                    self._backoff.add_fault(name, str(absence), step.index)

        await asyncio.gather(*map(one, names))
        return answers

    async def _offer(self, silos: Members, step: Step) -> set[str]:
        """Those who accept. At first it waits for the whole roster, and then for those who are connected."""
        job = self._job
        job_offer = wire.Instruction(job_offer=wire.JobOffer(spec=job.spec_text))
        # Only the step under way at a crash can be missing from the store, unless that was restored.
        believable = len(job.spec.steps) if job.restored else max(job.next_step + 1, step.index)

        async def offer(name: str, deadline: float) -> None:
            mailbox = self._mailboxes[name]
            if mailbox.gone or not (self._first_offer or mailbox.connected):
                raise Absence("it is not connected", at_fault=False)
            try:
                next_step = (await mailbox.ask(job_offer, "accepted", deadline)).accepted.next_step
            except Declined as declined:
                # Declining costs the others nothing, and may change at any moment.
                raise Absence(str(declined), at_fault=False) from None
            if next_step > believable:
                raise Absence("it claims steps that were never asked for", at_fault=True)
            self._highest_step = max(self._highest_step, next_step)
            if not self._willing(name):
                raise Absence("it is outside its hours", at_fault=False)

        return set(await self._from_each(silos, offer, step))

    def _choose(self, candidates: Members, step: Step) -> Members:
        """Empty if they are too few. Silos in backoff are taken only if the job needs them."""
        least = self._job.spec.least_cohort
        candidates = {name: key for name, key in candidates.items() if self._may_have_model(name)}
        trusted = {name: set(self._mailboxes[name].status.trusted) for name in candidates}
        preferred = {name: key for name, key in candidates.items() if not self.is_backing_off(name, step)}
        members, left_out = mutually_trusting(preferred, trusted)
        if len(members) >= least:
            left_out |= {name: self._backoff.reason(name) for name in candidates if name not in preferred}
        else:
            members, left_out = mutually_trusting(candidates, trusted)
        self._absences = {name: why for name, why in self._absences.items() if name not in members} | left_out
        return members if len(members) >= least else {}

    def _may_have_model(self, name: str) -> bool:
        if name not in self._roster.silos():
            return False
        if objectors := self._sharing.objectors(name, self._job.number):
            names = ", ".join(sorted(objectors))
            self._absences[name] = f"it is not trusted by {names}, whose releases are in the model"
        return not objectors

    async def _agree_keys(self, members: Members, step: Step) -> set[str]:
        """Those who did not go through with it."""
        identities = list(members.values())
        proposal = wire.Instruction(
            proposal=wire.Proposal(
                spec=self._job.spec_text,
                members=[each.raw for each in identities],
                lineage=self._sharing.declared_lineage(self._job),
            )
        )

        async def propose(name: str, deadline: float) -> wire.Offer:
            offer = (await self._mailboxes[name].ask(proposal, "offer", deadline)).offer
            if offer.identity != members[name].raw:
                raise Absence("it signed in another's name", at_fault=True)
            try:
                offer_from_wire(offer).verify(self._job.hash, identities)
            except SecurityError:
                raise Absence("its signed key is not valid", at_fault=True) from None
            return offer

        offers = await self._from_each(members, propose, step)
        if len(offers) < len(members):
            return members.keys() - offers
        keys = wire.Instruction(cohort=wire.Cohort(offers=offers.values()))
        return members.keys() - await self._from_each(
            members, lambda name, deadline: self._mailboxes[name].ask(keys, "accepted", deadline), step
        )
