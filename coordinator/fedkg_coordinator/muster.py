"""Forms a cohort: invites the roster, finds silos that all trust each other, and passes their keys on."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from fedkg.transport.messages import offer_from_wire
from fedkg_coordinator.jobs import JobRecord
from fedkg_coordinator.links import Absence, Declined, Links
from fedkg_coordinator.roster import Roster
from fedkg_crypto.errors import SecurityError
from fedkg_crypto.identity import Identity
from fedkg_proto import fedkg_pb2 as wire

Answer = TypeVar("Answer")
Cohort = Mapping[str, Identity]

# A silo at fault sits out this many steps, and twice as many each further time.
_FIRST_BENCH = 8


class Muster:
    def __init__(self, job: JobRecord, roster: Roster, links: Links) -> None:
        self._job, self._roster, self._links = job, roster, links
        self._patient = True
        self._faults: Counter[str] = Counter()
        self._benched: dict[str, int] = {}
        self._last_fault: dict[str, str] = {}
        self._suspects: list[str] = []
        self.cohort: Cohort = {}
        self.absences: dict[str, str] = {}
        self.highest_step = job.next_step
        """One past the highest step that any silo has released."""

    async def from_each(
        self, names: Iterable[str], ask: Callable[[str, float], Awaitable[Answer]], step: int
    ) -> dict[str, Answer]:
        """Waits for every silo until the deadline, never for a quorum, and notes why any did not answer."""
        deadline = asyncio.get_running_loop().time() + self._job.spec.deadline_s
        answers = {}

        async def one(name: str) -> None:
            try:
                answers[name] = await ask(name, deadline)
            except Absence as absence:
                self.absences[name] = str(absence)
                if absence.at_fault:
                    self._benched[name] = step + _FIRST_BENCH * 2 ** min(self._faults[name], 20)
                    self._faults[name] += 1
                    self._last_fault[name] = str(absence)

        await asyncio.gather(*map(one, names))
        return answers

    def is_benched(self, name: str, step: int) -> bool:
        return step < self._benched.get(name, 0) or name in self._suspects[-1:]

    def suspect_next(self) -> None:
        """Masks that fail to cancel do not say whose fault it is, so members are left out in turn."""
        untried = [name for name in self.cohort if name not in self._suspects]
        self._suspects = [*self._suspects, *untried[:1]] if untried else []

    def is_stale(self, step: int, *, between_rounds: bool) -> bool:
        """Whether a member has left or, between rounds, another silo could join."""
        silos = self._roster.silos()
        if not self.cohort or any(
            silos.get(n) != key or not self._willing(n) for n, key in self.cohort.items()
        ):
            return True
        outsiders = (name for name in silos if name not in self.cohort and not self.is_benched(name, step))
        return between_rounds and any(
            self._links[name].connected and self._willing(name) for name in outsiders
        )

    def _willing(self, name: str) -> bool:
        return not self._links[name].gone and self._links[name].profile.available

    async def form(self, step: int) -> None:
        """Leaves `cohort` empty if too few silos can take part."""
        before, self.cohort = self.cohort, {}
        silos = self._roster.silos()
        self.absences = {name: "it was revoked" for name in before if name not in silos}
        ready = await self._invite(silos, step)
        self._patient = False
        while len(members := self._choose({n: silos[n] for n in silos if n in ready}, step)) >= self._least:
            agreed = members.keys() if members == before else await self._agree_keys(members, step)
            if len(agreed) == len(members):
                self.cohort = members
                return
            before, ready = {}, ready - (members.keys() - agreed)

    @property
    def _least(self) -> int:
        return self._job.spec.least_cohort

    async def _invite(self, silos: Cohort, step: int) -> set[str]:
        """At first it waits for the whole roster, and afterwards only for those who are connected."""
        invitation = wire.Instruction(invitation=wire.Invitation(spec=self._job.spec_text))
        # Only the step under way at a crash can be missing from the store, unless that was restored.
        believable = len(self._job.spec.steps) if self._job.restored else max(self._job.next_step + 1, step)

        async def invite(name: str, deadline: float) -> None:
            link = self._links[name]
            if link.gone or not (self._patient or link.connected):
                raise Absence("it is not connected", at_fault=False)
            try:
                next_step = (await link.ask(invitation, "accepted", deadline)).accepted.next_step
            except Declined as declined:
                # Declining costs the others nothing, and may change at any moment.
                raise Absence(str(declined), at_fault=False) from None
            if next_step > believable:
                raise Absence("it claims steps that were never asked for", at_fault=True)
            self.highest_step = max(self.highest_step, next_step)
            if not self._willing(name):
                raise Absence("it is outside its hours", at_fault=False)

        return set(await self.from_each(silos, invite, step))

    def _choose(self, ready: Cohort, step: int) -> Cohort:
        """Benched silos are taken only if the job could not go on without them."""
        benched = {name for name in ready if self.is_benched(name, step)}
        members, left_out = self._mutually_trusting({n: key for n, key in ready.items() if n not in benched})
        if len(members) >= self._least:
            left_out |= {
                name: self._last_fault.get(name, "it may be why masks did not cancel") for name in benched
            }
        else:
            members, left_out = self._mutually_trusting(ready)
        self.absences = {n: why for n, why in self.absences.items() if n not in members} | left_out
        return members

    def _mutually_trusting(self, ready: Cohort) -> tuple[Cohort, dict[str, str]]:
        """Drops the silo with the most conflicts, the newest first, until there are none."""
        trusted = {name: {key.fingerprint, *self._links[name].profile.trusted} for name, key in ready.items()}
        members, left_out = dict(ready), {}
        while doubts := [
            (a, b) for a in members for b in members if members[b].fingerprint not in trusted[a]
        ]:
            conflicts = Counter(name for pair in doubts for name in pair)
            worst = max(reversed(members), key=conflicts.__getitem__)
            doubted, doubters = [b for a, b in doubts if a == worst], [a for a, b in doubts if b == worst]
            left_out[worst] = (
                f"it does not trust {', '.join(sorted(doubted))}"
                if doubted
                else f"it is not trusted by {', '.join(sorted(doubters))}"
            )
            del members[worst]
        return members, left_out

    async def _agree_keys(self, members: Cohort, step: int) -> set[str]:
        """Those who went through with it."""
        identities = list(members.values())
        proposal = wire.Proposal(spec=self._job.spec_text, members=[identity.raw for identity in identities])

        async def propose(name: str, deadline: float) -> wire.Offer:
            offer = (
                await self._links[name].ask(wire.Instruction(proposal=proposal), "offer", deadline)
            ).offer
            if offer.identity != members[name].raw:
                raise Absence("it signed in another's name", at_fault=True)
            try:
                offer_from_wire(offer).verify(self._job.hash, identities)
            except SecurityError:
                raise Absence("its signed key is not valid", at_fault=True) from None
            return offer

        offers = await self.from_each(members, propose, step)
        if len(offers) < len(members):
            return set(offers)
        keys = wire.Instruction(cohort=wire.Cohort(offers=offers.values()))
        return set(
            await self.from_each(members, lambda n, end: self._links[n].ask(keys, "accepted", end), step)
        )
